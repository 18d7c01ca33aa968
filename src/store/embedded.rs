//! Durable keys and values in SQLite, for a daemon that runs alone.
//!
//! SQLite makes a commit atomic and durable, but does not notice a changed byte or a log cut short. So each commit
//! also stores a seal, of its number and a checksum over all rows, and the number is then noted in a file beside
//! the database. That note is not synced, so it can only lag: if it is ahead, acknowledged changes are missing.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use rusqlite::{Connection, config::DbConfig};

pub const FORMAT_VERSION: i32 = 1;
const DATABASE: &str = "state.db";
const LOG: &str = "state.db-wal";
const LAST_COMMIT: &str = "state.last-commit";
/// A commit writes whole pages. This is the least that holds a usual record without an overflow page.
const PAGE_BYTES: usize = 2048;
/// Sorts after every other key, so that it usually shares a page with the newest lease.
const SEAL_KEY: &str = "~seal";

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another tpud is using it; stop that one, or give this one its own --state-dir")]
    InUse,
    #[error("it has format {0}, from a newer tpud; this one reads up to {FORMAT_VERSION}. Upgrade tpud")]
    Newer(i32),
    #[error(
        "it is damaged: {0}. Restore the folder from a copy or, once no job runs on these chips, move it away to start empty"
    )]
    Damaged(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl From<rusqlite::Error> for OpenError {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{CannotOpen, DiskFull, PermissionDenied, ReadOnly, SystemIoFailure};
        match error.sqlite_error_code() {
            Some(CannotOpen | DiskFull | PermissionDenied | ReadOnly | SystemIoFailure) => {
                io::Error::other(error).into()
            }
            _ => Self::Damaged(error.to_string()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    #[error(transparent)]
    Unwritten(#[from] rusqlite::Error),
    /// The kernel may have dropped what it could not write, and a second sync would not say so.
    #[error("the disk failed to sync: {0}")]
    Unsynced(io::Error),
}

/// `None` deletes a key.
pub type Changes = BTreeMap<String, Option<Vec<u8>>>;
pub type Rows = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy, Default, PartialEq)]
struct Seal {
    commit: u64,
    /// The exclusive or of every row's checksum.
    checksum: u32,
}

impl Seal {
    fn encode(self) -> String {
        format!("{:020} {:08x}", self.commit, self.checksum)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (commit, checksum) = str::from_utf8(bytes).ok()?.split_once(' ')?;
        Some(Self { commit: commit.parse().ok()?, checksum: u32::from_str_radix(checksum, 16).ok()? })
    }
}

pub struct Embedded {
    database: Connection,
    log: File,
    last_commit: File,
    seal: Seal,
    checksums: HashMap<String, u32>,
    _locked_folder: File,
}

fn checksum(key: &str, value: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key.as_bytes());
    hasher.update(value);
    hasher.finalize()
}

/// The database holds secrets.
fn private_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

impl Embedded {
    pub fn open(folder: &Path) -> Result<(Self, Rows), OpenError> {
        fs::create_dir_all(folder)?;
        let locked_folder = File::open(folder)?;
        locked_folder.try_lock().map_err(|failure| match failure {
            TryLockError::WouldBlock => OpenError::InUse,
            TryLockError::Error(error) => error.into(),
        })?;

        // The note is made only after the database, so finding it means that there was state here.
        let noted = match fs::read(folder.join(LAST_COMMIT)) {
            Ok(bytes) => Some(Seal::decode(&bytes).unwrap_or_default().commit),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let database = open_database(&folder.join(DATABASE), noted.is_some())?;
        let mut rows: Rows = (database.prepare("SELECT key, value FROM records")?)
            .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
            .collect::<Result<_, _>>()?;

        let seal = rows.remove(SEAL_KEY).and_then(|bytes| Seal::decode(&bytes)).unwrap_or_default();
        let checksums: HashMap<_, _> = rows.iter().map(|(key, value)| (key.clone(), checksum(key, value))).collect();
        if checksums.values().fold(0, |all, one| all ^ one) != seal.checksum {
            return Err(OpenError::Damaged("its records do not match their checksum".to_owned()));
        }
        if let Some(noted) = noted.filter(|&noted| noted > seal.commit) {
            return Err(OpenError::Damaged(format!(
                "it ends at commit {}, but {noted} were acknowledged",
                seal.commit
            )));
        }

        let log = File::open(folder.join(LOG))?;
        // A daemon that was killed may have left a commit unsynced, which must not be acknowledged as it is.
        log.sync_data()?;
        let last_commit = private_file(&folder.join(LAST_COMMIT))?;
        if noted.is_none() {
            locked_folder.sync_all()?;
            File::open(folder.join(".."))?.sync_all()?;
        }
        Ok((Self { database, log, last_commit, seal, checksums, _locked_folder: locked_folder }, rows))
    }

    /// All or nothing, and on disk when it returns.
    pub fn commit(&mut self, changes: Changes) -> Result<(), CommitError> {
        if let Err(error) = self.write(&changes) {
            // SQLite has already rolled back after some errors, and then this fails harmlessly.
            let _ = self.database.execute_batch("ROLLBACK");
            return Err(error.into());
        }
        self.log.sync_data().map_err(CommitError::Unsynced)?;
        for (key, value) in changes {
            match value {
                Some(value) => self.checksums.insert(key.clone(), checksum(&key, &value)),
                None => self.checksums.remove(&key),
            };
        }
        // A note that lags only weakens a later check.
        let _ = self.last_commit.write_all_at(self.seal.encode().as_bytes(), 0);
        Ok(())
    }

    fn write(&mut self, changes: &Changes) -> rusqlite::Result<()> {
        let mut seal = Seal { commit: self.seal.commit + 1, ..self.seal };
        let mut put = self.database.prepare_cached(
            "INSERT INTO records VALUES (?1, ?2) ON CONFLICT (key) DO UPDATE SET value = excluded.value",
        )?;
        self.database.prepare_cached("BEGIN")?.execute([])?;
        for (key, value) in changes {
            seal.checksum ^= self.checksums.get(key).copied().unwrap_or(0);
            if let Some(value) = value {
                seal.checksum ^= checksum(key, value);
                put.execute((key, value))?;
            } else {
                self.database.prepare_cached("DELETE FROM records WHERE key = ?1")?.execute([key])?;
            }
        }
        put.execute((SEAL_KEY, seal.encode().as_bytes()))?;
        self.database.prepare_cached("COMMIT")?.execute([])?;
        self.seal = seal;
        Ok(())
    }
}

fn open_database(path: &Path, must_exist: bool) -> Result<Connection, OpenError> {
    if must_exist && (!path.try_exists()? || path.metadata()?.len() == 0) {
        return Err(OpenError::Damaged(format!("{DATABASE} is missing or empty")));
    }
    private_file(path)?;
    let database = Connection::open(path)?;
    // Closing then leaves damaged files as they were found, and keeps the log at its full size for the next start.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    database.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    match database.pragma_query_value(None, "user_version", |row| row.get(0))? {
        FORMAT_VERSION => {}
        0 if !must_exist => database.execute_batch(&format!(
            "PRAGMA page_size = {PAGE_BYTES};
             BEGIN;
             CREATE TABLE records (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
             PRAGMA user_version = {FORMAT_VERSION};
             COMMIT"
        ))?,
        newer if newer > FORMAT_VERSION => return Err(OpenError::Newer(newer)),
        _ => return Err(OpenError::Damaged("it has no format version".to_owned())),
    }
    // A short log soon stops growing, and syncing an overwrite is much quicker than syncing an append.
    database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 256")?;
    // All that FULL adds to this is an fsync of the log after each commit. We use fdatasync, which skips the inode.
    database.execute_batch("PRAGMA synchronous = NORMAL")?;
    match database.pragma_query_value(None, "quick_check", |row| row.get::<_, String>(0))? {
        verdict if verdict == "ok" => Ok(database),
        verdict => Err(OpenError::Damaged(verdict.replace('\n', " "))),
    }
}
