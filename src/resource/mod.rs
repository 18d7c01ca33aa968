//! Typed, named, reference-counted resources, kept in containers.
//!
//! Deleting a name or cleaning up a container drops only the manager's reference: a resource is freed, once, when
//! its last user lets go.

use std::{
    any::{Any, TypeId},
    collections::{BTreeMap, btree_map},
    sync::Arc,
};

use parking_lot::Mutex;
use tpud_api::error::{Error, Result, error, fail};
use tpud_core::text;

pub trait Resource: Any + Send + Sync {
    const TYPE: &'static str;

    fn describe(&self) -> String;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub type_name: &'static str,
    pub name: String,
    pub description: String,
}

struct Entry {
    resource: Arc<dyn Any + Send + Sync>,
    listing: Listing,
    /// Resources are listed in the order they were made and freed in the reverse, since later ones may use earlier.
    serial: u64,
}

type Container = BTreeMap<(TypeId, String), Entry>;

#[derive(Default)]
struct State {
    containers: BTreeMap<String, Container>,
    last_serial: u64,
}

#[derive(Default)]
pub struct ResourceManager {
    state: Mutex<State>,
}

impl ResourceManager {
    /// ALREADY_EXISTS if the container has this type and name.
    pub fn create<R: Resource>(&self, container: &str, name: &str, resource: R) -> Result<Arc<R>> {
        let new = Arc::new(resource);
        if !Arc::ptr_eq(&self.lookup_or_insert(container, name, &new), &new) {
            fail!(ALREADY_EXISTS, "there is already a {} named {}", R::TYPE, text::quoted(name));
        }
        Ok(new)
    }

    pub fn lookup<R: Resource>(&self, container: &str, name: &str) -> Result<Arc<R>> {
        let state = self.state.lock();
        let entry = state.containers.get(container).and_then(|entries| entries.get(&key::<R>(name)));
        entry.map(downcast).ok_or_else(|| missing::<R>(name))
    }

    /// The one that has this name, which is `resource` unless there was one already.
    pub fn lookup_or_insert<R: Resource>(&self, container: &str, name: &str, resource: &Arc<R>) -> Arc<R> {
        let State { containers, last_serial } = &mut *self.state.lock();
        match containers.entry(container.to_owned()).or_default().entry(key::<R>(name)) {
            btree_map::Entry::Occupied(entry) => downcast(entry.get()),
            btree_map::Entry::Vacant(vacancy) => {
                let listing = Listing { type_name: R::TYPE, name: name.to_owned(), description: resource.describe() };
                *last_serial += 1;
                vacancy.insert(Entry { resource: resource.clone(), listing, serial: *last_serial });
                resource.clone()
            }
        }
    }

    pub fn delete<R: Resource>(&self, container: &str, name: &str) -> Result<()> {
        // Dropped after the lock is released: freeing a resource may be slow.
        let entry = self.state.lock().containers.get_mut(container).and_then(|entries| entries.remove(&key::<R>(name)));
        entry.map(drop).ok_or_else(|| missing::<R>(name))
    }

    /// Deletes everything in a container, if it exists.
    pub fn clean_up(&self, container: &str) {
        let entries = self.state.lock().containers.remove(container).unwrap_or_default();
        // They are freed in this order as the vector is dropped.
        let mut entries: Vec<Entry> = entries.into_values().collect();
        entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.serial));
    }

    pub fn list(&self, container: &str) -> Vec<Listing> {
        let state = self.state.lock();
        let mut entries: Vec<&Entry> =
            state.containers.get(container).into_iter().flat_map(Container::values).collect();
        entries.sort_unstable_by_key(|entry| entry.serial);
        entries.into_iter().map(|entry| entry.listing.clone()).collect()
    }
}

fn key<R: Resource>(name: &str) -> (TypeId, String) {
    (TypeId::of::<R>(), name.to_owned())
}

fn downcast<R: Resource>(entry: &Entry) -> Arc<R> {
    entry.resource.clone().downcast().expect("entries are keyed by their type")
}

fn missing<R: Resource>(name: &str) -> Error {
    error!(NOT_FOUND, "there is no {} named {}", R::TYPE, text::quoted(name))
}

#[cfg(test)]
mod tests {
    use tpud_api::error::Code;

    use super::*;

    type Freed = Arc<Mutex<Vec<u32>>>;

    #[derive(Debug)]
    struct Tracked(u32, Freed);
    #[derive(Debug)]
    struct Other;

    impl Drop for Tracked {
        fn drop(&mut self) {
            self.1.lock().push(self.0);
        }
    }

    impl Resource for Tracked {
        const TYPE: &'static str = "tracked";

        fn describe(&self) -> String {
            self.0.to_string()
        }
    }

    impl Resource for Other {
        const TYPE: &'static str = "other";

        fn describe(&self) -> String {
            String::new()
        }
    }

    #[test]
    fn a_name_is_unique_within_its_container_and_type() {
        let manager = ResourceManager::default();
        let freed = Freed::default();
        manager.create("a", "x", Tracked(1, freed.clone())).unwrap();
        assert_eq!(manager.create("a", "x", Tracked(2, freed.clone())).unwrap_err().code, Code::ALREADY_EXISTS);
        assert_eq!(*freed.lock(), [2]);
        assert_eq!(manager.lookup::<Other>("a", "x").unwrap_err().code, Code::NOT_FOUND);
        assert_eq!(manager.lookup::<Tracked>("b", "x").unwrap_err().code, Code::NOT_FOUND);
        manager.create("a", "x", Other).unwrap();
        assert_eq!(manager.lookup::<Tracked>("a", "x").unwrap().0, 1);
    }

    #[test]
    fn a_resource_is_freed_once_when_its_last_user_lets_go() {
        let manager = ResourceManager::default();
        let freed = Freed::default();
        for number in 1..=4 {
            manager.create("a", &number.to_string(), Tracked(number, freed.clone())).unwrap();
        }
        let in_use = manager.lookup::<Tracked>("a", "2").unwrap();
        manager.delete::<Tracked>("a", "2").unwrap();
        assert_eq!(manager.delete::<Tracked>("a", "2").unwrap_err().code, Code::NOT_FOUND);
        assert_eq!(manager.list("a").iter().map(|listing| &listing.name).collect::<Vec<_>>(), ["1", "3", "4"]);
        manager.clean_up("a");
        manager.clean_up("a");
        assert_eq!(*freed.lock(), [4, 3, 1]);
        drop(in_use);
        assert_eq!(*freed.lock(), [4, 3, 1, 2]);
    }

    #[test]
    fn racing_creators_share_one_resource() {
        let (manager, freed) = (ResourceManager::default(), Freed::default());
        let insert = |number| manager.lookup_or_insert("a", "x", &Arc::new(Tracked(number, freed.clone())));
        let got: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|number| scope.spawn(move || insert(number))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert!(got.iter().all(|resource| Arc::ptr_eq(resource, &got[0])));
        assert_eq!(freed.lock().len(), 7);
    }
}
