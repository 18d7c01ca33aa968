//! Durable keys and values in SQLite, for a daemon that runs alone.
//!
//! SQLite makes a commit atomic and durable, but does not notice a changed byte or a log cut short. So each commit
//! also stores a seal, of its number and a checksum over all rows, and the number is then noted in a file beside
//! the database. That note is not synced, so it can only lag: if it is ahead, acknowledged changes are missing.
//!
//! The three files are there together or not at all, so any one that is left shows that there was state here.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io,
    ops::Range,
    os::{
        fd::AsFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use rusqlite::{Connection, OptionalExtension, config::DbConfig};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::history::{Filing, Shelf};
use crate::takeover;

pub const FORMAT_VERSION: i32 = 1;
const DATABASE: &str = "state.db";
const LOG: &str = "state.db-wal";
const LAST_COMMIT: &str = "state.last-commit";
const FILES: [&str; 3] = [DATABASE, LOG, LAST_COMMIT];
/// There while the other three are first being made.
const UNFINISHED: &str = "state.new";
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
    /// What has been written is in files that the next daemon would not find.
    #[error("the state folder has been changed under the daemon: {0}")]
    Displaced(OpenError),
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
    path: PathBuf,
    locked_folder: File,
    /// Of each of [`FILES`].
    identities: Vec<Identity>,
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

/// A file's device and inode.
type Identity = (u32, u32, u64);

/// It does not ask for the file's times. Since Linux 6.13, that makes each next write update its inode too.
fn identity(folder: impl AsFd, path: impl rustix::path::Arg) -> io::Result<Identity> {
    let found = statx(folder, path, AtFlags::EMPTY_PATH, StatxFlags::INO)?;
    Ok((found.stx_dev_major, found.stx_dev_minor, found.stx_ino))
}

fn lock(folder: &Path) -> Result<File, OpenError> {
    fs::create_dir_all(folder)?;
    let locked = File::open(folder)?;
    takeover::lock(&locked)
        .map_err(|error| if takeover::is_in_use(&error) { OpenError::InUse } else { error.into() })?;
    Ok(locked)
}

/// The number of the last commit that is known to have been acknowledged. `None` if there has been no state here.
fn read_note(folder: &Path) -> Result<Option<u64>, OpenError> {
    let size = |name| folder.join(name).metadata().ok().map(|file| file.len());
    match fs::read(folder.join(LAST_COMMIT)) {
        Ok(_) if size(DATABASE).unwrap_or(0) == 0 => Err(OpenError::Damaged(format!("{DATABASE} is missing or empty"))),
        Ok(bytes) => Ok(Some(Seal::decode(&bytes).unwrap_or_default().commit)),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        Err(_) => match (size(DATABASE), size(LOG)) {
            (None, None) => Ok(None),
            _ if size(UNFINISHED).is_some() => Ok(None),
            (Some(_), Some(_)) => Err(OpenError::Damaged(format!(
                "{LAST_COMMIT} is missing; if you know the other files to be whole, an empty one will do"
            ))),
            (Some(_), None) => Err(OpenError::Damaged(format!("{LOG} and {LAST_COMMIT} are missing"))),
            (None, Some(_)) => Err(OpenError::Damaged(format!("{DATABASE} and {LAST_COMMIT} are missing"))),
        },
    }
}

fn read_rows(database: &Connection) -> rusqlite::Result<Rows> {
    database.prepare("SELECT key, value FROM records")?.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
}

fn read_history(database: &Connection, shelf: Shelf, keys: Range<u64>) -> rusqlite::Result<Vec<(u64, Vec<u8>)>> {
    let query = format!("SELECT key, value FROM {} WHERE key >= ?1 AND key < ?2 ORDER BY key", shelf.name());
    let bounds = [keys.start, keys.end].map(u64::cast_signed);
    database
        .prepare_cached(&query)?
        .query_map(bounds, |row| Ok((i64::cast_unsigned(row.get(0)?), row.get(1)?)))?
        .collect()
}

fn file(database: &Connection, filing: &Filing) -> rusqlite::Result<usize> {
    match filing {
        Filing::Put(shelf, key, value) => database
            .prepare_cached(&format!("REPLACE INTO {} VALUES (?1, ?2)", shelf.name()))?
            .execute((key.cast_signed(), value)),
        Filing::DropBelow(shelf, key) => database
            .prepare_cached(&format!("DELETE FROM {} WHERE key < ?1", shelf.name()))?
            .execute([key.cast_signed()]),
    }
}

fn identities(folder: &Path) -> io::Result<Vec<Identity>> {
    FILES.iter().map(|name| identity(CWD, folder.join(name))).collect()
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()?;
    File::open(folder.join(".."))?.sync_all()
}

impl Embedded {
    pub fn open(folder: &Path) -> Result<(Self, Rows), OpenError> {
        let locked_folder = lock(folder)?;
        let noted = read_note(folder)?;
        if noted.is_none() {
            private_file(&folder.join(UNFINISHED))?;
            locked_folder.sync_all()?;
        }
        let database = open_database(&folder.join(DATABASE), noted.is_some())?;
        let mut rows = read_rows(&database)?;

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

        make_shelves(&database)?;
        let log = File::open(folder.join(LOG))?;
        // A daemon that was killed may have left a commit unsynced, which must not be acknowledged as it is.
        log.sync_data()?;
        let last_commit = private_file(&folder.join(LAST_COMMIT))?;
        if folder.join(UNFINISHED).exists() {
            sync_folder(folder)?;
            fs::remove_file(folder.join(UNFINISHED))?;
            locked_folder.sync_all()?;
        }
        let (path, identities) = (folder.to_owned(), identities(folder)?);
        Ok((Self { database, log, last_commit, seal, checksums, path, locked_folder, identities }, rows))
    }

    /// All or nothing, and on disk when it returns.
    pub(super) fn commit(&mut self, changes: Changes, filings: &[Filing]) -> Result<(), CommitError> {
        self.commit_to_open_files(changes, filings)?;
        self.keep_in_place().map_err(CommitError::Displaced)
    }

    pub(super) fn read_history(&self, shelf: Shelf, keys: Range<u64>) -> rusqlite::Result<Vec<(u64, Vec<u8>)>> {
        read_history(&self.database, shelf, keys)
    }

    pub(super) fn last_in_history(&self, shelf: Shelf) -> rusqlite::Result<Option<u64>> {
        let last: Option<i64> =
            self.database.query_row(&format!("SELECT max(key) FROM {}", shelf.name()), [], |row| row.get(0))?;
        Ok(last.map(i64::cast_unsigned))
    }

    /// They have a table of their own, which state from 0.1.0 lacks.
    pub fn chip_addresses(&self) -> Result<Option<Vec<u8>>, OpenError> {
        if !self.database.table_exists(None, "chips")? {
            return Ok(None);
        }
        Ok(self.database.query_row("SELECT addresses FROM chips", [], |row| row.get(0)).optional()?)
    }

    pub fn keep_chip_addresses(&mut self, addresses: &[u8]) -> Result<(), OpenError> {
        self.database.execute_batch("CREATE TABLE IF NOT EXISTS chips (addresses BLOB NOT NULL)")?;
        self.database.execute("REPLACE INTO chips (rowid, addresses) VALUES (1, ?1)", [addresses])?;
        Ok(self.log.sync_data()?)
    }

    /// Files that have been removed can still be read and written, but no later daemon would find them. So they are
    /// made again. Other files in their place are not ours to overwrite.
    pub fn keep_in_place(&mut self) -> Result<(), OpenError> {
        let mut is_any_missing = false;
        for (name, &ours) in FILES.iter().zip(&self.identities) {
            match identity(CWD, self.path.join(name)) {
                Ok(found) if found == ours => {}
                Ok(_) => return Err(io::Error::other(format!("{name} has been replaced")).into()),
                Err(error) if error.kind() == io::ErrorKind::NotFound => is_any_missing = true,
                Err(error) => return Err(error.into()),
            }
        }
        if is_any_missing {
            tracing::warn!(folder = %self.path.display(), "state files have been removed; writing them again");
            self.write_again()?;
        }
        Ok(())
    }

    fn write_again(&mut self) -> Result<(), OpenError> {
        let (mut rows, chip_addresses) = (read_rows(&self.database)?, self.chip_addresses()?);
        rows.remove(SEAL_KEY);
        if identity(CWD, &self.path).ok() != Some(identity(&self.locked_folder, "")?) {
            self.locked_folder = lock(&self.path)?;
        }
        // The note goes first, so that a crash on the way leaves state that is seen to be damaged.
        self.last_commit = private_file(&self.path.join(LAST_COMMIT))?;
        self.last_commit.write_all_at(self.seal.encode().as_bytes(), 0)?;
        self.last_commit.sync_all()?;
        for path in [DATABASE, LOG].map(|name| self.path.join(name)).iter().filter(|path| path.exists()) {
            fs::remove_file(path)?;
        }

        let removed = std::mem::replace(&mut self.database, open_database(&self.path.join(DATABASE), false)?);
        let mut history = Vec::new();
        for shelf in [Shelf::Entries, Shelf::Digests] {
            let rows = read_history(&removed, shelf, 0..i64::MAX as u64)?;
            history.extend(rows.into_iter().map(|(key, value)| Filing::Put(shelf, key, value)));
        }
        self.log = File::open(self.path.join(LOG))?;
        self.identities = identities(&self.path)?;
        chip_addresses.map(|addresses| self.keep_chip_addresses(&addresses)).transpose()?;
        self.seal.checksum = 0;
        self.checksums.clear();
        let everything = rows.into_iter().map(|(key, value)| (key, Some(value))).collect();
        self.commit_to_open_files(everything, &history).map_err(io::Error::other)?;
        Ok(sync_folder(&self.path)?)
    }

    fn commit_to_open_files(&mut self, changes: Changes, filings: &[Filing]) -> Result<(), CommitError> {
        if let Err(error) = self.write(&changes, filings) {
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

    fn write(&mut self, changes: &Changes, filings: &[Filing]) -> rusqlite::Result<()> {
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
        filings.iter().try_for_each(|filing| file(&self.database, filing).map(drop))?;
        put.execute((SEAL_KEY, seal.encode().as_bytes()))?;
        self.database.prepare_cached("COMMIT")?.execute([])?;
        self.seal = seal;
        Ok(())
    }
}

fn open_database(path: &Path, must_exist: bool) -> Result<Connection, OpenError> {
    private_file(path)?;
    let database = Connection::open(path)?;
    // Closing then leaves damaged files as they were found, and keeps the log at its full size for the next start.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    database.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    match database.pragma_query_value(None, "user_version", |row| row.get(0))? {
        FORMAT_VERSION => {}
        0 if !must_exist => {
            database.execute_batch(&format!(
                "PRAGMA page_size = {PAGE_BYTES};
                 BEGIN;
                 CREATE TABLE records (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
                 PRAGMA user_version = {FORMAT_VERSION}"
            ))?;
            make_shelves(&database)?;
            database.execute_batch("COMMIT")?;
        }
        newer if newer > FORMAT_VERSION => return Err(OpenError::Newer(newer)),
        _ => return Err(OpenError::Damaged("it has no format version".to_owned())),
    }
    // A short log soon stops growing, and syncing an overwrite is much quicker than syncing an append.
    database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 256")?;
    // All that FULL adds to this is an fsync of the log after each commit. We use fdatasync, which skips the inode.
    database.execute_batch("PRAGMA synchronous = NORMAL")?;
    // The history may be large, and no lease rests on it. So it is neither checked here nor sealed.
    let verdict: String = database.query_row("PRAGMA quick_check(records)", [], |row| row.get(0))?;
    if verdict != "ok" {
        return Err(OpenError::Damaged(verdict.replace('\n', " ")));
    }
    Ok(database)
}

/// State from 0.1.0 lacks them.
fn make_shelves(database: &Connection) -> rusqlite::Result<()> {
    [Shelf::Entries, Shelf::Digests].into_iter().try_for_each(|shelf| {
        let table = shelf.name();
        database.execute_batch(&format!(
            "CREATE TABLE IF NOT EXISTS {table} (key INTEGER PRIMARY KEY, value BLOB NOT NULL)"
        ))
    })
}
