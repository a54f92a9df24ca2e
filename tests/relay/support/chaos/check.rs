//! Compares what the writers committed with what a consumer received. It knows nothing of the relay.

use std::collections::{HashMap, HashSet};

/// A key, and the row's place in it, counted from 1 under the key's lock.
pub type Committed = HashMap<String, (i32, i64)>;

#[derive(Debug, Default)]
pub struct Verdict {
    pub committed: usize,
    pub missing: usize,
    pub never_committed: usize,
    pub out_of_order: usize,
    pub duplicates: usize,
    pub most_duplicates_in_one_fault: usize,
}

/// `fault_starts` has the length that the queue had before each fault.
pub fn check(committed: &Committed, received: &[String], fault_starts: &[usize]) -> Verdict {
    let mut verdict = Verdict { committed: committed.len(), ..Verdict::default() };
    let (mut seen, mut last_of_key) = (HashSet::new(), HashMap::new());
    let mut duplicates_by_fault = vec![0; fault_starts.len() + 1];
    for (place, message_id) in received.iter().enumerate() {
        match committed.get(message_id) {
            None => verdict.never_committed += 1,
            Some(_) if !seen.insert(message_id) => {
                duplicates_by_fault[fault_starts.partition_point(|&start| start <= place)] += 1
            }
            Some(&(key, number)) => {
                verdict.out_of_order += usize::from(last_of_key.insert(key, number).unwrap_or(0) > number)
            }
        }
    }
    verdict.missing = committed.len() - seen.len();
    verdict.duplicates = duplicates_by_fault.iter().sum();
    verdict.most_duplicates_in_one_fault = duplicates_by_fault.into_iter().max().unwrap();
    verdict
}
