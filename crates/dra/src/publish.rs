//! Keeps this node's `ResourceSlice` true to the daemon's inventory.

use std::{collections::BTreeSet, convert::Infallible, pin::pin, time::Duration};

use anyhow::Context;
use futures_util::StreamExt;
use k8s_openapi::api::{
    core::v1::Node,
    resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Api, Resource,
    api::{ListParams, ObjectMeta, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use tokio::{sync::watch, time::sleep};
use tpud_client::api::v1;

use crate::{Driver, RETRY_AFTER, devices, explain};

/// A run of short jobs must not become as many writes to the API server.
const LEAST_BETWEEN_WRITES: Duration = Duration::from_millis(200);
/// The API server adds five characters to it, and allows 63.
const LONGEST_NAME_PREFIX: usize = 57;

impl Driver {
    /// While the daemon is away the chips stay as they were last published.
    pub async fn keep_publishing(&self) -> Infallible {
        let (offer, mut offered) = watch::channel(None);
        let follow_inventory = async {
            loop {
                let Err(error) = self.follow_inventory(&offer).await;
                tracing::warn!(why = explain(&error), "cannot follow the inventory");
                sleep(RETRY_AFTER).await;
            }
        };
        let write = async {
            // The kubelet deletes its node's slices whenever it starts.
            let config = watcher::Config::default().fields(&self.selector());
            let mut changes = pin!(watcher(self.slices(), config).default_backoff());
            loop {
                let devices = offered.borrow_and_update().clone();
                if let Some(devices) = devices
                    && let Err(error) = self.publish(devices).await
                {
                    tracing::warn!(why = explain(&error), "cannot publish the chips");
                    sleep(RETRY_AFTER).await;
                    continue;
                }
                sleep(LEAST_BETWEEN_WRITES).await;
                tokio::select! {
                    _ = offered.changed() => {}
                    _ = changes.next() => {}
                }
            }
        };
        tokio::select! {
            never = follow_inventory => never,
            never = write => never,
        }
    }

    async fn follow_inventory(&self, offer: &watch::Sender<Option<Vec<Device>>>) -> anyhow::Result<Infallible> {
        let mut changes = self.tpud.inventory().watch_inventory(v1::WatchInventoryRequest {}).await?.into_inner();
        // A daemon that takes up another topology ends that stream.
        let topology = self.tpud.topology().get_topology(v1::GetTopologyRequest::default()).await?.into_inner();
        let host = self.tpud.topology().get_host(v1::GetHostRequest::default()).await?.into_inner();
        let all = devices::describe(&topology, &host, &self.settings.node_name);
        drop(topology);
        let mut on_offer = BTreeSet::new();
        loop {
            let change = changes.message().await?.context("the daemon has closed the stream")?;
            for chip in change.chips.iter().filter(|chip| all.contains_key(&chip.id())) {
                if devices::is_on_offer(chip) {
                    on_offer.insert(chip.id());
                } else {
                    on_offer.remove(&chip.id());
                }
            }
            let devices = Some(on_offer.iter().map(|id| all[id].clone()).collect());
            offer.send_if_modified(|earlier| std::mem::replace(earlier, devices.clone()) != devices);
        }
    }

    fn slices(&self) -> Api<ResourceSlice> {
        Api::all(self.kubernetes.clone())
    }

    fn selector(&self) -> String {
        format!("spec.driver={},spec.nodeName={}", self.settings.driver_name, self.settings.node_name)
    }

    async fn publish(&self, devices: Vec<Device>) -> anyhow::Result<()> {
        let slices = self.slices();
        let mut published = slices.list(&ListParams::default().fields(&self.selector())).await?.items.into_iter();
        let mut slice = match published.next() {
            Some(slice) => slice,
            None => self.empty_slice().await?,
        };
        // A creation whose answer was lost may have been repeated.
        for name in published.filter_map(|extra| extra.metadata.name) {
            slices.delete(&name, &Default::default()).await?;
        }
        if slice.metadata.name.is_some() && slice.spec.devices.as_deref().unwrap_or_default() == devices {
            return Ok(());
        }
        let count = devices.len();
        slice.spec.devices = Some(devices);
        slice.spec.pool.generation += 1;
        match &slice.metadata.name {
            Some(name) => slices.replace(name, &PostParams::default(), &slice).await?,
            None => slices.create(&PostParams::default(), &slice).await?,
        };
        tracing::info!(count, "chips published");
        Ok(())
    }

    /// It belongs to the node, and so goes when that does.
    async fn empty_slice(&self) -> anyhow::Result<ResourceSlice> {
        let (driver, name) = (&self.settings.driver_name, &self.settings.node_name);
        let node = Api::<Node>::all(self.kubernetes.clone())
            .get(name)
            .await
            .with_context(|| format!("cannot find the node {name}"))?;
        let prefix: String = format!("{name}-{driver}").chars().take(LONGEST_NAME_PREFIX).collect();
        let owner = node.controller_owner_ref(&()).map(|it| OwnerReference { block_owner_deletion: None, ..it });
        Ok(ResourceSlice {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", prefix.trim_end_matches(['.', '-']))),
                owner_references: Some(owner.into_iter().collect()),
                ..Default::default()
            },
            spec: ResourceSliceSpec {
                driver: driver.clone(),
                node_name: Some(name.clone()),
                pool: ResourcePool { name: name.clone(), generation: 0, resource_slice_count: 1 },
                ..Default::default()
            },
        })
    }
}
