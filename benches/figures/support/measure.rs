//! Closed-loop timing. Contenders take turns, so that a noisy moment costs them alike.

use std::{
    fmt,
    process::Command,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, join_all},
};
use itertools::Itertools;
use tonic::transport::Channel;

use super::Server;

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(700);

/// How long each of many like things took.
pub struct Times(Vec<Duration>);

impl FromIterator<Duration> for Times {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        Self(times.into_iter().sorted_unstable().collect())
    }
}

impl Times {
    pub fn p50(&self) -> Duration {
        self.0[self.0.len() / 2]
    }

    pub fn p99(&self) -> Duration {
        self.0[self.0.len() * 99 / 100]
    }
}

/// To three figures.
pub fn brief(time: Duration) -> String {
    let (value, unit) = match time.as_secs_f64() {
        seconds if seconds < 1e-3 => (seconds * 1e6, "µs"),
        seconds if seconds < 1.0 => (seconds * 1e3, "ms"),
        seconds => (seconds, "s"),
    };
    format!("{value:.*} {unit}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "p50 {}, p99 {}", brief(self.p50()), brief(self.p99()))
    }
}

pub struct Throughput {
    pub rate: f64,
    pub times: Times,
    /// The server's, for each operation.
    pub cpu: Duration,
}

impl fmt::Display for Throughput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0}/s, {}, CPU {}", self.rate, self.times, brief(self.cpu))
    }
}

type Operation<'a> = Box<dyn Fn(Channel, usize) -> LocalBoxFuture<'a, ()> + 'a>;

pub struct Contender<'a> {
    server: &'a Server,
    operation: Operation<'a>,
}

/// `operation` is given its caller's own connection, and its caller's number.
pub fn contender<'a, F: Future + 'a>(
    server: &'a Server,
    operation: impl Fn(Channel, usize) -> F + 'a,
) -> Contender<'a> {
    Contender { server, operation: Box::new(move |channel, caller| operation(channel, caller).map(drop).boxed_local()) }
}

/// Each contender's median round.
pub async fn race<const N: usize>(callers: usize, contenders: [Contender<'_>; N]) -> [Throughput; N] {
    let mut channels = Vec::new();
    for contender in &contenders {
        channels.push(join_all((0..callers).map(|_| contender.server.channel())).await);
        round(contender, &channels[channels.len() - 1], ROUND / 3).await;
    }
    let mut rounds = [(); N].map(|()| Vec::new());
    for _ in 0..ROUNDS {
        for ((contender, channels), rounds) in contenders.iter().zip(&channels).zip(&mut rounds) {
            rounds.push(round(contender, channels, ROUND).await);
        }
    }
    rounds.map(|rounds| rounds.into_iter().sorted_by(|a, b| a.rate.total_cmp(&b.rate)).nth(ROUNDS / 2).unwrap())
}

async fn round(contender: &Contender<'_>, channels: &[Channel], length: Duration) -> Throughput {
    let (started, cpu) = (Instant::now(), contender.server.cpu());
    let caller = async |(number, channel): (usize, &Channel)| {
        let mut times = Vec::new();
        while started.elapsed() < length {
            times.push(timed((contender.operation)(channel.clone(), number)).await);
        }
        times
    };
    let times = join_all(channels.iter().enumerate().map(caller)).await.concat();
    Throughput {
        rate: times.len() as f64 / started.elapsed().as_secs_f64(),
        cpu: contender.server.cpu().saturating_sub(cpu) / times.len() as u32,
        times: times.into_iter().collect(),
    }
}

pub async fn timed(work: impl Future) -> Duration {
    let started = Instant::now();
    work.await;
    started.elapsed()
}

/// Collects what `trial` says that it took.
pub async fn repeat(count: usize, mut trial: impl AsyncFnMut() -> Duration) -> Times {
    let mut times = Vec::new();
    for _ in 0..count {
        times.push(trial().await);
    }
    times.into_iter().collect()
}

/// The median of each, over rounds in which they take turns.
pub async fn in_turns<const N: usize>(rounds: usize, mut round: impl AsyncFnMut() -> [Duration; N]) -> [Duration; N] {
    let mut all = Vec::new();
    for _ in 0..rounds {
        all.push(round().await);
    }
    std::array::from_fn(|column| all.iter().map(|round| round[column]).collect::<Times>().p50())
}

pub fn time_command(command: &mut Command) -> Duration {
    let started = Instant::now();
    let output = command.output().unwrap();
    let took = started.elapsed();
    assert!(output.status.success(), "{command:?}: {output:?}");
    took
}
