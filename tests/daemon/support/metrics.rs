//! A daemon's Prometheus metrics, and what they show of leaks.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Daemon, eventually};

pub async fn scrape(daemon: &Daemon) -> String {
    scrape_at(&daemon.metrics).await
}

pub async fn scrape_at(address: &str) -> String {
    let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
    let mut reply = String::new();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    reply.split_once("\r\n\r\n").unwrap().1.to_owned()
}

/// Descriptors, and tasks if the daemon says.
pub async fn footprint(daemon: &Daemon) -> (usize, usize) {
    let tasks = scrape(daemon).await.lines().find_map(|line| line.strip_prefix("tpud_tasks ")?.parse().ok());
    (daemon.process.open_files().len(), tasks.unwrap_or(0))
}

pub async fn until_footprint(daemon: &Daemon, (descriptors, tasks): (usize, usize)) {
    let is_back = async || Some(footprint(daemon).await).filter(|now| now.0 <= descriptors && now.1 <= tasks);
    eventually(&format!("it is back to {descriptors} descriptors and {tasks} tasks"), is_back).await;
}
