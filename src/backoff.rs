//! Exponential backoff with jitter, for rows, destinations and reconnects.

use crate::message::{MILLISECOND, Micros, SECOND};

/// For a server that is away.
pub const RECONNECT: Backoff = Backoff { initial: 50 * MILLISECOND, max: 2 * SECOND };

/// The pause after a failure that follows `earlier` others. The first is tried again at once, as it is mostly a stale connection.
pub fn retry_pause(earlier: u32, random: &mut fastrand::Rng) -> Micros {
    if earlier == 0 { 0 } else { RECONNECT.after(earlier, random) }
}

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub initial: Micros,
    pub max: Micros,
}

impl Backoff {
    /// The pause after failure number `failures`: between three quarters and all of its step.
    pub fn after(self, failures: u32, random: &mut fastrand::Rng) -> Micros {
        let step = self.initial.saturating_mul(1 << failures.saturating_sub(1).min(62)).min(self.max);
        step - random.i64(0..=step / 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_the_cap_and_never_overflows() {
        let backoff = Backoff { initial: 1_000, max: 60_000 };
        let mut random = fastrand::Rng::with_seed(1);
        for (failures, step) in [(1, 1_000), (2, 2_000), (6, 32_000), (7, 60_000), (1_100, 60_000), (u32::MAX, 60_000)]
        {
            let pauses: Vec<_> = (0..50).map(|_| backoff.after(failures, &mut random)).collect();
            assert!(pauses.iter().all(|pause| (step * 3 / 4..=step).contains(pause)), "{failures}: {pauses:?}");
            assert!(pauses.iter().any(|&pause| pause != pauses[0]), "no jitter");
        }
    }
}
