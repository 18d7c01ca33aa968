//! Finding and loading device libraries, through `dlopen`.

use std::fs;

use itertools::Itertools;
use nix::sys::signal::Signal;
use tonic::Code;
use tpud::api::v1::{self, get_platform_request::Selector};

use crate::support::{tools::*, *};

const EVERY_INTERFACE: [&str; 3] = ["pjrt.c", "legacy.c", "legacy.c -DOLDER"];

async fn platforms(daemon: &Daemon) -> v1::ListPlatformsResponse {
    daemon.client.topology().list_platforms(v1::ListPlatformsRequest {}).await.unwrap().into_inner()
}

async fn devices(daemon: &Daemon) -> Result<Vec<v1::Device>, tonic::Status> {
    Ok(daemon.client.topology().list_devices(v1::ListDevicesRequest::default()).await?.into_inner().devices)
}

#[tokio::test]
async fn every_interface_reports_a_slice_as_the_simulator_lays_it_out() {
    let simulated = Daemon::simulate("v3-32").await.topology().await;
    for recipe in EVERY_INTERFACE {
        let launch =
            Launch::standin(recipe).env("STANDIN_SLICE", "4,4,1").env("STANDIN_HOST", "2").env("STANDIN_CORES", "2");
        let daemon = launch.env("STANDIN_KIND", "TPU v3").env("STANDIN_VERSION", "2").start().await;
        let topology = daemon.topology().await;
        assert_eq!(topology.devices, simulated.devices, "{recipe}");
        assert_eq!(
            (&*topology.platform, &*topology.accelerator_type, topology.simulated),
            ("tpu", "v3-32", Some(false))
        );
        assert_eq!((topology.version, topology.local_host_id, topology.host_count), (Some(2), Some(2), Some(4)));
        assert_eq!(
            devices(&daemon).await.unwrap().iter().map(v1::Device::id).collect_vec(),
            [16, 17, 18, 19, 24, 25, 26, 27]
        );
        assert!(daemon.process.children().is_empty(), "the library must have let go of the chips");

        // Alone, a daemon leases only its own host.
        assert_eq!(daemon.map().await, "????????..??..??");
        assert_refused(daemon.try_acquire(chip_ids(&[0])).await, Code::InvalidArgument, "only the chips of host 2");
        assert_refused(daemon.try_acquire(chips(8)).await, Code::InvalidArgument, "ask for 1, 2 or 4");
    }
}

#[tokio::test]
async fn what_a_library_does_not_report_is_absent_or_marked() {
    let embedding = async |daemon: &Daemon, core_type: v1::CoreType| {
        let request = v1::GetTopologyRequest { core_type: core_type.into(), ..Default::default() };
        daemon.client.topology().get_topology(request).await.map(|reply| reply.into_inner().devices.len())
    };
    let pjrt = Launch::standin("pjrt.c").start().await;
    assert_eq!(pjrt.topology().await.assumed, ["wraparound"]);
    assert_refused(embedding(&pjrt, v1::CoreType::EmbeddingV2).await, Code::Unimplemented, "does not report");

    let legacy = Launch::standin("legacy.c").start().await;
    assert_eq!(legacy.topology().await.assumed, ["wraparound", "chip indices"]);
    assert_eq!(embedding(&legacy, v1::CoreType::EmbeddingV1).await.unwrap(), 4);
    assert_eq!(embedding(&legacy, v1::CoreType::EmbeddingV2).await.unwrap(), 0);
    assert_eq!(platforms(&legacy).await.platforms[0].version, "0.0.1 stand-in");

    let minimal = Launch::standin("legacy.c -DMINIMAL").start().await.topology().await;
    assert_eq!(
        (minimal.version, &*minimal.accelerator_type, minimal.wraparound, minimal.devices.len()),
        (None, "", None, 4)
    );
}

#[tokio::test]
async fn chip_index_and_pair_bounds_follow_the_measured_wiring() {
    let daemon = Launch::standin("pjrt.c").env("STANDIN_WIRING", "2,0,3,1").start().await;
    let lease = daemon.acquire(chips(2)).await;
    assert_eq!(lease.chips.iter().map(|chip| (chip.id(), chip.index())).collect_vec(), [(0, 1), (2, 0)]);
    assert_eq!((&*lease.env["TPU_VISIBLE_CHIPS"], &*lease.env["TPU_CHIPS_PER_HOST_BOUNDS"]), ("0,1", "1,2,1"));

    let unmeasured = Launch::standin("legacy.c").with("--pair-shape 2x1x1").start().await;
    assert_eq!(unmeasured.acquire(chips(2)).await.env["TPU_CHIPS_PER_HOST_BOUNDS"], "2,1,1");
}

#[tokio::test]
async fn each_way_of_failing_has_its_own_message() {
    let fault = |recipe: &str, fault: &str| Launch::standin(recipe).env("STANDIN_FAULT", fault);
    let mut cases = vec![
        (Launch::new("--library $DIR/absent.so"), "absent.so: cannot open shared object file"),
        (Launch::new("--library /etc/passwd"), "invalid ELF header"),
        (Launch::new("--library libm.so.6"), "exports neither GetPjrtApi nor TfTpu_Initialize"),
        (Launch::standin("legacy.c -DWITHOUT_NODE_FREE"), "lacks the symbol TpuNodeContext_Free"),
        (Launch::standin("legacy.c").with("--abi pjrt"), "lacks the symbol GetPjrtApi"),
        (Launch::standin("pjrt.c -DWITHOUT_ATTRIBUTES"), "lacks the function PJRT_DeviceDescription_Attributes"),
        (Launch::standin("pjrt.c -DMAJOR=1"), "it has PJRT 1."),
        (Launch::standin("legacy.c").env("TPU_LOAD_LIBRARY", "0"), "TPU_LOAD_LIBRARY=0 forbids"),
        (fault("legacy.c", "null"), "found no TPU platform"),
        (Launch::cpu_plugin(1).with("--plugin-option cpu_device_count=many"), "killed by SIGABRT"),
    ];
    for recipe in EVERY_INTERFACE {
        cases.extend([
            (
                fault(recipe, "abort"),
                "killed by SIGABRT; its last output: F0000 standin.cc:1] Check failed: chip is on fire\n",
            ),
            (fault(recipe, "segfault"), "killed by SIGSEGV"),
            (fault(recipe, "hang").with("--library-timeout 300ms"), "did not answer within 300ms"),
            (fault(recipe, "error"), "Device or resource busy"),
            (fault(recipe, "holes"), "inconsistent topology"),
        ]);
    }
    for (launch, expected) in cases {
        let refusal = launch.refusal().await;
        assert_says(&refusal, expected);
        assert_says(&refusal, "--simulate");
    }
}

#[tokio::test]
async fn a_failed_library_is_listed_but_not_registered() {
    let daemon = Launch::standin("pjrt.c").env("STANDIN_FAULT", "segfault").with("--simulate v4-8").start().await;
    let listed = platforms(&daemon).await;
    assert_eq!(listed.platforms.iter().map(|platform| &platform.name).collect_vec(), ["simulator"]);
    assert_says(&listed.failures[0].reason, "SIGSEGV");
}

#[tokio::test]
async fn a_hanging_library_dies_with_the_daemon() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let launch = Launch::standin("pjrt.c").env("STANDIN_FAULT", "hang");
        let mut daemon = Running::start(&mut launch.command());
        let hanging =
            async || fs::read_to_string(launch.path("standin.log")).ok()?.split_once("hanging ")?.1.trim().parse().ok();
        let driver = eventually("the library hangs", hanging).await;
        daemon.signal(signal);
        assert_eq!(daemon.finish().await.status.success(), signal == Signal::SIGTERM);
        eventually("the driver is gone", async || (!is_alive(driver)).then_some(())).await;
    }
}

#[tokio::test]
async fn libtpu_is_found_wherever_it_is_installed() {
    let library = standin("pjrt.c");
    let wheel = "venv/lib/python3.12/site-packages/libtpu/libtpu.so";
    for (place, variable, value) in [
        ("any.so", "TPU_LIBRARY_PATH", "$DIR/any.so"),
        ("lib/libtpu.so", "LD_LIBRARY_PATH", "$DIR/lib"),
        (wheel, "VIRTUAL_ENV", "$DIR/venv"),
        (wheel, "PATH", "$DIR/venv/bin"),
        ("site/libtpu/libtpu.so", "PYTHONPATH", "$DIR/site"),
    ] {
        let launch = Launch::new("").env(variable, value);
        launch.write("venv/bin/python3", "");
        let refusal = launch.refusal().await;
        assert_says(&refusal, "TPU_LIBRARY_PATH, the loader's path, and libtpu wheels");
        launch.write(place, "");
        fs::copy(&library, launch.path(place)).unwrap();
        assert_eq!(launch.start().await.topology().await.platform, "tpu", "{variable}");
    }
    let preloaded = Launch::new("--library self").env("LD_PRELOAD", &library).start().await;
    assert_eq!(platforms(&preloaded).await.platforms[0].library, "self");
    preloaded.acquire(v1::AcquireRequest { hosted: true, ..chips(1) }).await;
}

#[tokio::test]
async fn abi_chooses_where_a_library_has_both() {
    for (flags, abi) in [("", v1::Abi::Pjrt), ("--abi LEGACY", v1::Abi::Legacy)] {
        let daemon = Launch::standin("pjrt.c legacy.c").with(flags).start().await;
        assert_eq!(platforms(&daemon).await.platforms[0].abi(), abi);
    }
}

#[tokio::test]
async fn options_and_init_args_reach_the_library() {
    let launch = Launch::standin("pjrt.c").env("LIBTPU_INIT_ARGS", "--a=1  --b");
    launch.clone().with("--plugin-option n=-3 --plugin-option on=True --plugin-option text=a=1").start().await;
    assert_eq!(
        launch.take_standin_log()[..4],
        ["init args --a=1  --b", "option n int -3", "option on bool 1", "option text string a=1"]
    );

    launch.instead("--library").argument(&standin("legacy.c")).start().await;
    assert_eq!(launch.take_standin_log()[..3], ["init arg [--a=1]", "init arg []", "init arg [--b]"]);
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_legacy_interface_takes_and_honours_libtpus_lock() {
    let launch = Launch::standin("legacy.c").env("ALLOW_MULTIPLE_LIBTPU_LOAD", "0");
    // The daemon gets a /tmp of its own, which still has the test's folder in it, and the build if that is there.
    let own_tmp = concat!(
        "for kept in $DIR \"$(dirname \"$1\")\" '",
        env!("CARGO_TARGET_TMPDIR"),
        "'; do
             inner=$DIR/tmp/${kept#/tmp}; mkdir -p \"$inner\"; mount --bind \"$kept\" \"$inner\"
         done
         mount --rbind $DIR/tmp /tmp"
    );
    drop(launch.start_as(launch.command_in("--mount", own_tmp)).await);
    assert!(launch.take_standin_log().contains(&"lock file present".to_owned()));
    assert!(!launch.path("tmp/libtpu_lockfile").exists());

    let held = fs::File::create(launch.path("tmp/libtpu_lockfile")).unwrap();
    rustix::fs::fcntl_lock(&held, rustix::fs::FlockOperation::NonBlockingLockExclusive).unwrap();
    let launch = launch.env("TPUD_STATE_DIR", "$DIR/other").env("TPUD_SOCKET", "$DIR/other.sock");
    assert_says(
        &finish(&mut launch.command_in("--mount", own_tmp)).await.failure(),
        "another process holds /tmp/libtpu_lockfile",
    );
}

#[tokio::test]
async fn an_unusable_device_keeps_its_place_and_is_not_leased() {
    for recipe in EVERY_INTERFACE {
        let daemon = Launch::standin(recipe).env("STANDIN_BROKEN", "1").start().await;
        let devices = devices(&daemon).await.unwrap();
        assert_eq!(
            devices.iter().map(|device| (device.ordinal(), device.unusable_reason.contains("HBM"))).collect_vec(),
            [(0, false), (1, true), (2, false), (3, false)]
        );
        assert_eq!(daemon.map().await, ".?..");
        assert_eq!(ids_of(&daemon.acquire(chips(2)).await), [2, 3]);
    }
}

#[tokio::test]
async fn a_platform_with_no_devices_is_listed() {
    let empty = |recipe| Launch::standin(recipe).env("STANDIN_FAULT", "empty");
    for launch in [empty("pjrt.c"), empty("legacy.c"), Launch::cpu_plugin(0)] {
        let daemon = launch.start().await;
        assert_eq!(platforms(&daemon).await.platforms[0].device_count, Some(0));
        assert_refused(devices(&daemon).await, Code::NotFound, "has no devices");
        assert_refused(daemon.try_acquire(chips(1)).await, Code::NotFound, "has no devices");
        assert_says(&daemon.run("status").await.ok(), "0 devices");
    }
}

#[tokio::test]
async fn platforms_are_selected_by_name_default_sole_or_exception() {
    let select = async |daemon: &Daemon, selector: Option<Selector>| {
        let reply = daemon.client.topology().get_platform(v1::GetPlatformRequest { selector }).await;
        reply.map(|reply| reply.into_inner().platform.unwrap()).map(|platform| (platform.name, platform.leased))
    };
    let (name, except) =
        (|name: &str| Some(Selector::Name(name.into())), |name: &str| Some(Selector::Except(name.into())));

    let one = Daemon::simulate("v4-8").await;
    assert_eq!(select(&one, Some(Selector::Sole(true))).await.unwrap(), ("simulator".into(), true));
    assert_refused(select(&one, except("Simulator")).await, Code::NotFound, "the platforms are: simulator");

    let two = Launch::cpu_plugin(2).with("--simulate v4-8").start().await;
    assert_eq!(select(&two, None).await.unwrap(), ("cpu".into(), true));
    assert_eq!(select(&two, name("SIMULATOR")).await.unwrap(), ("simulator".into(), false));
    assert_eq!(select(&two, except("Host")).await.unwrap().0, "simulator");
    assert_refused(select(&two, Some(Selector::Sole(true))).await, Code::InvalidArgument, "cpu, simulator");
    assert_refused(select(&two, name("tpu")).await, Code::NotFound, "cpu, simulator");

    let three = Launch::cpu_plugin(2).with("--simulate v4-8 --library").argument(&standin("pjrt.c"));
    assert_says(&three.refusal().await, "name one of: cpu, tpu, simulator");
    let three = three.with("--platform TPU").start().await;
    assert_eq!(select(&three, name("tpu")).await.unwrap(), ("tpu".into(), true));
    assert_refused(select(&three, None).await, Code::InvalidArgument, "several");
}
