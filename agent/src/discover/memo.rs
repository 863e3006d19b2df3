//! Work that many ranks need done once, such as reading one library.

use crate::lock;
use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex},
};

type Slot<V> = Arc<Mutex<Option<Arc<V>>>>;

/// Values by key. A caller waits only for those who are making the value that it wants, so a file
/// system that hangs stops nobody else.
pub struct Memo<K, V>(Mutex<HashMap<K, Slot<V>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> Memo<K, V> {
    /// The value for `key`, made if need be. A failure is not remembered.
    pub fn get_or_make<E>(&self, key: K, make: impl FnOnce() -> Result<V, E>) -> Result<Arc<V>, E> {
        let slot = Arc::clone(lock(&self.0).entry(key).or_default());
        let mut value = lock(&slot);
        match &*value {
            Some(value) => Ok(Arc::clone(value)),
            None => Ok(Arc::clone(value.insert(Arc::new(make()?)))),
        }
    }

    /// The value for `key`, if it is ready.
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        lock(&self.0).get(key)?.try_lock().ok()?.clone()
    }

    /// Drops the values that nobody holds.
    pub fn forget_unused(&self) {
        lock(&self.0).retain(|_, slot| {
            let in_use = |value: &Arc<V>| Arc::strong_count(value) > 1;
            Arc::strong_count(slot) > 1 || lock(slot).as_ref().is_some_and(in_use)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_made_once_and_kept_while_it_is_held() {
        let memo = Memo::default();
        assert_eq!(memo.get_or_make(1, || Err("no")), Err("no"));
        let held = memo.get_or_make(1, || Ok::<_, ()>('a')).unwrap();
        memo.forget_unused();
        assert_eq!(*memo.get_or_make(1, || Ok::<_, ()>('b')).unwrap(), 'a');
        drop(held);
        memo.forget_unused();
        assert_eq!(memo.get(&1), None);
    }
}
