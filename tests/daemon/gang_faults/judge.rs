//! Judges a launch by what its processes printed and how they exited, and by nothing that a daemon says.

use std::{collections::BTreeSet, process::ExitStatus};

use itertools::Itertools;

/// What became of `tpud run` on one host.
#[derive(Debug)]
pub struct Run {
    pub host: usize,
    /// `None` if it had to be killed because it never ended.
    pub status: Option<ExitStatus>,
    pub has_vanished: bool,
    pub stdout: String,
    pub stderr: String,
}

#[derive(Debug)]
pub struct Launch {
    pub number: usize,
    pub runs: Vec<Run>,
    /// A daemon went away, or it was started on too few hosts, so it need not have started.
    pub may_not_start: bool,
}

impl Run {
    /// The numbers after a word that its job has printed.
    fn said(&self, word: &str) -> Option<Vec<i32>> {
        let line = self.stdout.lines().find_map(|line| line.strip_prefix(word))?;
        Some(line.split_whitespace().map(|number| number.parse().unwrap()).collect())
    }

    fn code(&self) -> Option<i32> {
        self.status?.code()
    }
}

impl Launch {
    pub fn leases(&self) -> BTreeSet<i32> {
        self.runs.iter().filter_map(|run| Some(run.said("started")?[0])).collect()
    }

    pub fn has_failed(&self) -> bool {
        self.runs.iter().any(|run| run.code() != Some(0))
    }

    pub fn faults(&self) -> BTreeSet<&'static str> {
        let mut faults = BTreeSet::new();
        let mut check = |holds: bool, otherwise| {
            if !holds {
                faults.insert(otherwise);
            }
        };
        let ranks = self.runs.iter().filter_map(|run| Some((run, run.said("started")?))).collect_vec();
        let failure = ranks
            .iter()
            .find_map(|(run, started)| Some((run, started[1], run.said("finished").filter(|it| it[0] != 0)?[0])));
        let has_lost_a_host = self.runs.iter().any(|run| run.has_vanished);
        let is_harmed = has_lost_a_host || failure.is_some();

        check(self.leases().len() <= 1 && ranks.iter().map(|(_, started)| started[1]).all_unique(), "it ran twice");
        check(!ranks.is_empty() || self.may_not_start, "it never ran, for no reason");
        check(is_harmed || ranks.iter().all(|(_, started)| started[2] as usize == ranks.len()), "only part of it ran");
        for run in self.runs.iter().filter(|run| !run.has_vanished) {
            check(run.status.is_some(), "a rank was left hanging");
            check(run.said("clash").is_none(), "a chip was open twice");
            match (run.said("started"), run.said("finished").map(|it| it[0])) {
                (None, _) if ranks.is_empty() => {
                    check(run.code() != Some(0) || has_lost_a_host, "it exited with 0 and never ran")
                }
                (None, _) => {
                    check(run.code() == Some(0) || is_harmed || self.may_not_start, "a host that was not needed failed")
                }
                (Some(_), None) => {
                    check(is_harmed, "a rank was killed, and none had failed");
                    check(run.code() != Some(0), "a rank that did not finish exited with 0");
                }
                (Some(_), Some(status)) => check(
                    run.code() == Some(status) || (has_lost_a_host && run.code() != Some(0)),
                    "an exit status was not the job's",
                ),
            }
            if let Some((failed, rank, status)) = failure.filter(|_| !has_lost_a_host && run.said("started").is_some())
            {
                let named = format!("rank {rank} on host-{} failed: exit status: {status}", failed.host);
                check(run.stderr.contains(&named), "a failure was not named on every host");
            }
        }
        faults
    }
}
