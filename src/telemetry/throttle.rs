//! Lets an event be logged once, then counts it.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

const PERIOD: Duration = Duration::from_secs(60);
const MAX_KINDS: usize = 64;

#[derive(Default)]
pub struct Throttle {
    /// When each event's period began, and its repeats since.
    events: HashMap<String, (Instant, u64)>,
}

impl Throttle {
    pub fn admits(&mut self, event: &str) -> bool {
        let is_one_too_many = self.events.len() >= MAX_KINDS && !self.events.contains_key(event);
        let event = if is_one_too_many { "other errors" } else { event };
        match self.events.get_mut(event) {
            Some((_, repeats)) => {
                *repeats += 1;
                false
            }
            None => self.events.insert(event.to_owned(), (Instant::now(), 0)).is_none(),
        }
    }

    /// Logs the counts of the periods that have ended. An event that did not repeat is forgotten.
    pub fn log_counts(&mut self) {
        self.events.retain(|event, (since, repeats)| {
            if since.elapsed() < PERIOD {
                return true;
            }
            let times = std::mem::take(repeats);
            *since = Instant::now();
            if times > 0 {
                tracing::warn!(event, times, "repeated in the last minute");
            }
            times > 0
        });
    }
}
