//! A lease for each claim that is prepared, and for no other.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::resource::v1::{DeviceAllocationResult, ResourceClaim};
use kube::Api;
use serde::Deserialize;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};
use tpud_client::api::{self, v1};

use crate::{Driver, devices, explain, kubelet::dra};

/// A lease's owner is this and its claim's namespace. No Unix user can have such a name.
pub const OWNER_PREFIX: &str = "kubernetes:";
const DRIVER_LABEL: &str = "dra.driver";
const NODE_LABEL: &str = "dra.node";
const CLAIM_LABEL: &str = "dra.claim";
const UID_LABEL: &str = "dra.claim-uid";
/// The kubelet gives a call 45 s. The lease keeps its place in the queue until the next.
const PREPARE_PATIENCE: Duration = Duration::from_secs(30);
const COLLECT_EVERY: Duration = Duration::from_secs(30);
/// tpud's limit, in bytes. Kubernetes's names are ASCII.
const LONGEST_NAME: usize = 128;

/// The opaque parameters of a claim or its class.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Parameters {
    whole_slice: Option<bool>,
}

impl Driver {
    /// `None` if it has gone, or is no longer allocated.
    async fn allocation(&self, claim: &dra::Claim) -> anyhow::Result<Option<DeviceAllocationResult>> {
        let claims = Api::<ResourceClaim>::namespaced(self.kubernetes.clone(), &claim.namespace);
        let found = claims.get_opt(&claim.name).await.context("cannot read the claim")?;
        let found = found.filter(|it| it.metadata.uid.as_ref() == Some(&claim.uid));
        let mut allocation = found.and_then(|it| it.status?.allocation?.devices).unwrap_or_default();
        let results = allocation.results.get_or_insert_default();
        results.retain(|result| result.driver == self.settings.driver_name && result.pool == self.settings.node_name);
        Ok((!results.is_empty()).then_some(allocation))
    }

    fn labels(&self, claim_uid: Option<&str>) -> BTreeMap<String, String> {
        let mut labels = BTreeMap::from([
            (DRIVER_LABEL.to_owned(), self.settings.driver_name.clone()),
            (NODE_LABEL.to_owned(), self.settings.node_name.clone()),
        ]);
        if let Some(uid) = claim_uid {
            labels.insert(UID_LABEL.to_owned(), uid.to_owned());
        }
        labels
    }

    /// Anyone can write our labels, but only an admin's lease lasts until it is released.
    async fn leases(&self, claim_uid: Option<&str>) -> Result<Vec<v1::Lease>, Status> {
        let request = v1::ListLeasesRequest { labels: self.labels(claim_uid), ..Default::default() };
        Ok(self.tpud.list_leases(request).await?.into_iter().filter(|lease| lease.until_released).collect())
    }

    fn wants_whole_slice(&self, allocation: &DeviceAllocationResult) -> anyhow::Result<bool> {
        let configs = allocation.config.iter().flatten().filter_map(|config| config.opaque.as_ref());
        let mut is_wanted = false;
        // The claim's own come after its class's.
        for config in configs.filter(|config| config.driver == self.settings.driver_name) {
            let parameters =
                Parameters::deserialize(&config.parameters.0).context("cannot use the claim's parameters")?;
            is_wanted = parameters.whole_slice.unwrap_or(is_wanted);
        }
        Ok(is_wanted)
    }

    pub async fn prepare(&self, claim: &dra::Claim) -> anyhow::Result<Vec<dra::Device>> {
        let host = async { Ok(self.tpud.topology().get_host(v1::GetHostRequest::default()).await?.into_inner()) };
        let earlier = async { Ok(self.leases(Some(&claim.uid)).await?) };
        let (allocation, host, earlier) = tokio::try_join!(self.allocation(claim), host, earlier)?;
        let allocation = allocation.context("the claim has no chips of this node")?;
        let whole_slice = self.wants_whole_slice(&allocation)?;
        let results = allocation.results.unwrap_or_default();
        ensure!(
            results.iter().all(|it| it.admin_access != Some(true)),
            "a chip opens in one process only, so adminAccess cannot be given"
        );
        ensure!(
            results.iter().all(|it| it.request == results[0].request),
            "a claim's chips are opened together, so it can have only one request for them; give each container its own claim"
        );
        let chip_id = |name: &str| {
            let chip = host.chips.iter().find(|chip| devices::name_of(chip.index()) == name);
            chip.map(v1::Chip::id).with_context(|| format!("this node has no {name}"))
        };
        let mut chip_ids: Vec<_> =
            results.iter().map(|result| chip_id(&result.device)).collect::<anyhow::Result<_>>()?;
        chip_ids.sort_unstable();
        ensure!(
            !whole_slice || chip_ids.len() == host.chips.len(),
            "wholeSlice needs all {} chips of the node",
            host.chips.len()
        );

        // After an earlier call the claim may have been allocated afresh, with other chips.
        let has_other_chips = |lease: &v1::Lease| !lease.chips.iter().map(v1::Chip::id).eq(chip_ids.iter().copied());
        for stale in earlier.iter().filter(|it| it.fence > 0 && has_other_chips(it)) {
            self.release(stale).await?;
        }
        if let Some(revoked) = earlier.iter().find_map(|it| it.ending.as_ref()) {
            bail!("the claim's lease has ended ({}); delete the pod to free its chips", revoked.message);
        }
        let lease = self.lease_for(claim, chip_ids, whole_slice).await?;
        let cdi_device = self.write_cdi(claim, &lease)?;
        let devices = results.into_iter().map(|result| dra::Device {
            // The kubelet knows a request, and not which of its alternatives was met.
            request_names: result.request.split('/').take(1).map(str::to_owned).collect(),
            pool_name: result.pool,
            device_name: result.device,
            cdi_device_ids: vec![cdi_device.clone()],
        });
        Ok(devices.collect())
    }

    async fn lease_for(&self, claim: &dra::Claim, chip_ids: Vec<i32>, whole_slice: bool) -> anyhow::Result<v1::Lease> {
        let mut labels = self.labels(Some(&claim.uid));
        labels.insert(CLAIM_LABEL.to_owned(), claim.name.clone());
        let request = v1::AcquireRequest {
            chip_ids,
            name: claim.name.chars().take(LONGEST_NAME).collect(),
            owner: format!("{OWNER_PREFIX}{}", claim.namespace),
            request_id: claim.uid.clone(),
            wait: Some(api::duration(Duration::MAX)),
            until_released: true,
            unattended: true,
            // Kubernetes has promised it these chips, and will not move it to others.
            priority: 1,
            labels,
            ..Default::default()
        };
        let mut lease = match self.tpud.leases().acquire(request).await {
            Err(status) if status.code() == Code::InvalidArgument => {
                let driver = &self.settings.driver_name;
                bail!(
                    "{}. A claim gets such chips by `matchAttribute: {driver}/pair` for 2, or `{driver}/quad` for 4",
                    status.message()
                )
            }
            reply => reply?.into_inner().lease.unwrap_or_default(),
        };
        if lease.fence == 0 || whole_slice {
            match timeout(PREPARE_PATIENCE, self.tpud.granted(&lease.id, &self.labels(Some(&claim.uid)))).await {
                Ok(granted) => granted?,
                Err(_) => bail!("waiting for its chips, as lease {}: {}", lease.id, lease.obstacle),
            }
            let request = v1::GetLeaseRequest { lease_id: lease.id, whole_slice, ..Default::default() };
            lease = self.tpud.leases().get_lease(request).await?.into_inner().lease.unwrap_or_default();
        }
        ensure!(lease.obstacle.is_empty(), "{}", lease.obstacle);
        api::variables::keep_only_device_variables(&mut lease);
        Ok(lease)
    }

    /// A claim that is not known has been unprepared already.
    pub async fn unprepare(&self, claim_uid: &str) -> anyhow::Result<()> {
        self.remove_cdi(claim_uid)?;
        for lease in self.leases(Some(claim_uid)).await? {
            self.release(&lease).await?;
        }
        Ok(())
    }

    async fn release(&self, lease: &v1::Lease) -> Result<(), Status> {
        match self.tpud.release(&lease.id, "").await {
            Err(status) if status.code() == Code::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// The kubelet may never say that a claim has gone, as when it has lost its state. The daemon may lose a lease too.
    pub async fn keep_collecting(&self) -> Infallible {
        loop {
            if let Err(error) = self.collect().await {
                tracing::warn!(why = explain(&error), "cannot bring the leases into line with the claims");
            }
            sleep(COLLECT_EVERY).await;
        }
    }

    async fn collect(&self) -> anyhow::Result<()> {
        let leases = self.leases(None).await?;
        for lease in &leases {
            let label = |key| lease.labels.get(key).cloned().unwrap_or_default();
            let namespace = lease.owner.trim_start_matches(OWNER_PREFIX).to_owned();
            let claim = dra::Claim { namespace, uid: label(UID_LABEL), name: label(CLAIM_LABEL) };
            if self.allocation(&claim).await?.is_none() {
                tracing::info!(lease = lease.id, claim.namespace, claim.name, "releasing a lease whose claim has gone");
                self.remove_cdi(&claim.uid)?;
                self.release(lease).await?;
            }
        }
        // The files are read second, since a claim that is unprepared loses its file first.
        for claim in self.prepared_claims() {
            if leases.iter().any(|lease| lease.labels.get(UID_LABEL) == Some(&claim.uid)) {
                continue;
            }
            if self.allocation(&claim).await?.is_some() {
                tracing::warn!(
                    claim.namespace,
                    claim.name,
                    "a claim that is prepared has no lease, so it is taken again"
                );
                self.prepare(&claim).await?;
            } else {
                self.remove_cdi(&claim.uid)?;
            }
        }
        Ok(())
    }
}
