#!/usr/bin/env bash
# A one-node Slurm with no authentication, which is its quickest setting, for the tests and the benchmarks.
# usage: slurm.sh UNPACKED FOLDER PORT PORT SETTINGS NODE_SETTINGS GRES_CONF
# Run it in mount and process namespaces of its own.
set -euo pipefail
unpacked=$1 folder=$2
cd "$folder"
mkdir spool state
echo "$7" > gres.conf
cat > slurm.conf <<CONF
ClusterName=bench
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$3
SlurmdPort=$4
PluginDir=$unpacked/usr/lib/x86_64-linux-gnu/slurm-wlm
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
$5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4 $6
PartitionName=all Nodes=ALL Default=YES
CONF
# The daemons go by their own names, and slurmd starts its helper from a fixed path.
mkdir -p usr/sbin
for name in slurmctld slurmd slurmstepd; do ln -s "$unpacked/usr/sbin/$name-wlm" usr/sbin/$name; done
mount -t overlay none /usr -o "lowerdir=$folder/usr:$unpacked/usr:/usr"
export SLURM_CONF=$folder/slurm.conf
/usr/sbin/slurmctld -D -i &
exec /usr/sbin/slurmd -D
