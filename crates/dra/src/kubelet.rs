//! The two sockets on which the kubelet finds and calls the driver.

use std::{fs, io, path::Path, sync::Arc};

use anyhow::Context;
use futures_util::{Stream, TryStreamExt, future::join_all, stream};
use tokio::net::{UnixListener, UnixStream};
use tonic::{Request, Response, Status, transport::Server};

use self::{
    dra::dra_plugin_server::{DraPlugin, DraPluginServer},
    registration::registration_server::{Registration, RegistrationServer},
};
use crate::{Driver, authority::without_authority, explain};

#[allow(clippy::all, unused_qualifications)]
pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

#[allow(clippy::all, unused_qualifications)]
mod registration {
    tonic::include_proto!("pluginregistration");
}

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
struct Service {
    driver: Arc<Driver>,
    endpoint: String,
}

pub async fn serve(driver: Arc<Driver>) -> anyhow::Result<()> {
    let root = std::path::absolute(&driver.settings.kubelet_dir)?;
    let name = &driver.settings.driver_name;
    let endpoint = root.join("plugins").join(name).join("dra.sock");
    // In this order, since the kubelet calls as soon as it sees the second.
    let calls = listen(&endpoint)?;
    let registrations = listen(&root.join(format!("plugins_registry/{name}-reg.sock")))?.map_ok(without_authority);
    let service = Service { endpoint: endpoint.display().to_string(), driver };
    tracing::info!(endpoint = service.endpoint, "serving");
    tokio::try_join!(
        Server::builder().serve_with_incoming(DraPluginServer::new(service.clone()), calls),
        Server::builder().serve_with_incoming(RegistrationServer::new(service), registrations),
    )?;
    Ok(())
}

fn listen(path: &Path) -> anyhow::Result<impl Stream<Item = io::Result<UnixStream>> + use<>> {
    let bind = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        if path.exists() {
            fs::remove_file(path)?;
        }
        UnixListener::bind(path)
    };
    let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
    Ok(stream::poll_fn(move |context| {
        listener.poll_accept(context).map(|accepted| Some(accepted.map(|(stream, _)| stream)))
    }))
}

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(&self, _: Request<registration::InfoRequest>) -> Reply<registration::PluginInfo> {
        Ok(Response::new(registration::PluginInfo {
            r#type: "DRAPlugin".to_owned(),
            name: self.driver.settings.driver_name.clone(),
            endpoint: self.endpoint.clone(),
            supported_versions: vec!["v1.DRAPlugin".to_owned()],
        }))
    }

    async fn notify_registration_status(
        &self,
        status: Request<registration::RegistrationStatus>,
    ) -> Reply<registration::RegistrationStatusResponse> {
        let status = status.into_inner();
        if status.plugin_registered {
            tracing::info!("registered with the kubelet");
        } else {
            tracing::error!(error = status.error, "the kubelet has refused the driver");
        }
        Ok(Response::new(registration::RegistrationStatusResponse {}))
    }
}

/// One claim's failure goes in its own entry, since an error of the call would void the others.
fn failure(claim: &dra::Claim, error: &anyhow::Error) -> String {
    let why = explain(error);
    tracing::warn!(claim.namespace, claim.name, why, "a call about a claim has failed");
    why
}

#[tonic::async_trait]
impl DraPlugin for Service {
    async fn node_prepare_resources(&self, request: Request<dra::Claims>) -> Reply<dra::PrepareResponse> {
        let prepare = async |claim: dra::Claim| match self.driver.prepare(&claim).await {
            Ok(devices) => (claim.uid, dra::Prepared { devices, error: String::new() }),
            Err(error) => (claim.uid.clone(), dra::Prepared { devices: Vec::new(), error: failure(&claim, &error) }),
        };
        let claims = join_all(request.into_inner().claims.into_iter().map(prepare)).await;
        Ok(Response::new(dra::PrepareResponse { claims: claims.into_iter().collect() }))
    }

    async fn node_unprepare_resources(&self, request: Request<dra::Claims>) -> Reply<dra::UnprepareResponse> {
        let unprepare = async |claim: dra::Claim| {
            let error = self.driver.unprepare(&claim.uid).await.err().map(|error| failure(&claim, &error));
            (claim.uid, dra::Unprepared { error: error.unwrap_or_default() })
        };
        let claims = join_all(request.into_inner().claims.into_iter().map(unprepare)).await;
        Ok(Response::new(dra::UnprepareResponse { claims: claims.into_iter().collect() }))
    }
}
