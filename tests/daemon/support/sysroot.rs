//! What a TPU VM shows of itself, made up.

use std::{
    collections::HashMap,
    fs,
    os::{fd::OwnedFd, unix::fs::symlink},
    path::Path,
    sync::Arc,
};

use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::pty::{self, OpenptFlags};
use tokio::{net::TcpListener, sync::watch};

use super::Launch;

impl Launch {
    fn pci_function(&self, address: &str, device: u16, subsystem: u16) -> String {
        let folder = format!("root/sys/bus/pci/devices/{address}");
        for (name, id) in [("vendor", 0x1ae0), ("device", device), ("subsystem_device", subsystem)] {
            self.write(&format!("{folder}/{name}"), &format!("{id:#06x}\n"));
        }
        folder
    }

    /// Puts chips in the sysroot, beside a network card and a disk. IOMMU groups run against the PCI addresses.
    pub fn with_board(self, generation: &str, chips: usize) -> Self {
        let (device, subsystem, functions) = match generation {
            "v2" => (0x27, 0x4e, 1),
            "v3" => (0x27, 0x4f, 1),
            "v4" => (0x5e, 0, 1),
            "v5e" => (0x63, 0, 1),
            "v5p" => (0x62, 0, 1),
            "v6e" => (0x6f, 0, 1),
            "tpu7x" => (0x76, 0, 2),
            _ => (0x83, 0, 1),
        };
        self.pci_function("0000:00:01.0", 0x42, 0);
        self.pci_function("0000:00:02.0", 0x1f, 0);
        for (index, function) in itertools::iproduct!(0..chips, 0..functions) {
            let folder = self.pci_function(&format!("0000:00:{:02x}.{function}", 20 - index), device, subsystem);
            if ["v2", "v3", "v4"].contains(&generation) {
                self.write(&format!("root/dev/accel{index}"), "");
            } else {
                let group = 8 + index * functions + function;
                symlink(format!("../../../kernel/iommu_groups/{group}"), self.path(&folder).join("iommu_group"))
                    .unwrap();
                self.write(&format!("root/dev/vfio/{group}"), "");
                self.write("root/dev/vfio/vfio", "");
            }
        }
        self
    }

    /// Makes the sysroot a GCE machine's, whose metadata server is this one.
    pub fn on_gce(self, metadata_address: &str) -> Self {
        self.write("root/sys/class/dmi/id/product_name", "Google Compute Engine\n");
        self.env("GCE_METADATA_IP", metadata_address)
    }

    /// Makes a node a character device, as real ones are, for as long as the answer is kept. It is a terminal's, so that
    /// nothing else here has its numbers.
    pub fn character_device(&self, node: &str) -> OwnedFd {
        let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&terminal).unwrap();
        self.replace_node(node, Path::new(pty::ptsname(&terminal, Vec::new()).unwrap().to_str().unwrap()));
        terminal
    }

    pub fn replace_node(&self, node: &str, target: &Path) {
        fs::remove_file(self.path(node)).unwrap();
        symlink(target, self.path(node)).unwrap();
    }
}

pub struct MetadataMock {
    pub address: String,
    /// The attributes that have been asked for.
    pub asked: Arc<Mutex<Vec<String>>>,
    /// By path.
    values: watch::Sender<HashMap<String, String>>,
}

impl MetadataMock {
    pub async fn start(attributes: &[(&str, &str)]) -> Self {
        let (listener, asked) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let (address, values) = (listener.local_addr().unwrap().to_string(), watch::Sender::default());
        let this = Self { address, asked: asked.clone(), values: values.clone() };
        attributes.iter().for_each(|(name, value)| this.set(&format!("attributes/{name}"), value));
        let answer = move |request: http::Request<_>| {
            let (path, query) = (request.uri().path().to_owned(), request.uri().query().unwrap_or_default().to_owned());
            asked.lock().extend(path.contains("/attributes/").then(|| path.clone()));
            let is_flavoured = request.headers().get("metadata-flavor").is_some_and(|value| value == "Google");
            let mut values = values.subscribe();
            async move {
                let etag = |value: &String| format!("{:08x}", crc32fast::hash(value.as_bytes()));
                let is_news = |all: &HashMap<_, _>| {
                    all.get(&path).is_none_or(|it| !query.ends_with(&format!("last_etag={}", etag(it))))
                };
                match values.wait_for(is_news).await.ok().and_then(|all| all.get(&path).cloned()) {
                    _ if !is_flavoured => Response::builder().status(StatusCode::FORBIDDEN).body(String::new()),
                    Some(value) => Response::builder().header("ETag", etag(&value)).body(value),
                    None => Response::builder().status(StatusCode::NOT_FOUND).body("not found".to_owned()),
                }
            }
        };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer.clone())));
            }
        });
        this
    }

    /// `key` is below `instance/`.
    pub fn set(&self, key: &str, value: &str) {
        self.values.send_modify(|all| _ = all.insert(format!("/computeMetadata/v1/instance/{key}"), value.to_owned()));
    }
}
