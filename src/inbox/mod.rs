//! Every decision about moving one queue into the inbox, with no I/O and no clock.
//!
//! The queue holds the truth until a row is committed, and only then is its delivery acked. A quorum queue
//! drops a message that has been delivered too often, and each subscription that ends with it unacked counts.
//! So a subscription is recorded before it is made, and starts with one message at a time.

mod bookmark;
mod held;
mod request;
#[cfg(test)]
mod simulation;

use std::collections::VecDeque;

use self::held::Held;
pub use self::{
    bookmark::{Bookmark, Finding, Position},
    request::{Action, Bid, Delivery, Event, Limits, Renewal, Request},
};
use crate::{
    backoff::retry_pause,
    message::{MILLISECOND, Micros, SECOND},
};

/// Longer than the broker takes to drop a frozen consumer.
pub const LEASE: Micros = 5 * SECOND;
const BEAT: Micros = SECOND;
const STANDBY_BEAT: Micros = 400 * MILLISECOND;
/// With this, it leaves room below a quorum queue's usual limit of 20.
pub const MAX_FRUITLESS: u32 = 10;
/// A message that has been delivered this often gets a subscription to itself.
const WORN: i64 = 3;
/// Deliveries that are on their way when a subscription is cancelled may go to the back of the queue.
const QUIET: Micros = 100 * MILLISECOND;
const LONGEST_WIND_DOWN: Micros = 2 * SECOND;

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Closed {
        until: Micros,
    },
    Connecting,
    /// The table is yet to hear of the subscription.
    Unrecorded,
    Consuming,
    /// Acks are withheld, so that the deliveries dry up.
    WindingDown {
        by: Micros,
    },
    Cancelling,
    Cancelled,
}

pub struct Intake {
    limits: Limits,
    random: fastrand::Rng,
    owner: i64,
    lease: Renewal,
    lease_until: Micros,
    renew_at: Micros,
    new_count: Option<u32>,
    /// When the request under way was made, in whose name, and with which count.
    request: Option<(Micros, i64, Option<u32>)>,
    failures: u32,
    resume_at: Micros,
    link: Link,
    link_failures: u32,
    prefetch: u16,
    /// What the last delivery says of those behind it, if this connection has had one.
    is_worn: Option<bool>,
    first_of_stream: Option<Position>,
    heard_at: Micros,
    has_lost_deliveries: bool,
    held: Held,
    is_full: bool,
    stop_by: Option<Micros>,
    has_said_goodbye: bool,
    actions: VecDeque<Action>,
}

impl Intake {
    pub fn new(limits: Limits, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            limits,
            owner: random.i64(..),
            random,
            lease: Renewal::default(),
            lease_until: 0,
            renew_at: 0,
            new_count: None,
            request: None,
            failures: 0,
            resume_at: 0,
            link: Link::Closed { until: 0 },
            link_failures: 0,
            prefetch: 0,
            is_worn: None,
            first_of_stream: None,
            heard_at: 0,
            has_lost_deliveries: false,
            held: Held::default(),
            is_full: true,
            stop_by: None,
            has_said_goodbye: false,
            actions: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, now: Micros, event: Event) {
        let is_connected = !matches!(self.link, Link::Closed { .. });
        match event {
            Event::Renewed(renewal) => self.renewed(now, renewal),
            Event::Stored(is_ours, batch) => self.stored(now, is_ours, batch),
            Event::Connected if is_connected => {
                (self.link, self.new_count, self.renew_at) = (Link::Unrecorded, Some(self.lease.fruitless + 1), now);
            }
            Event::Delivered(delivery) if is_connected => self.delivered(now, *delivery),
            Event::Cancelled if self.link == Link::Cancelling => self.link = Link::Cancelled,
            Event::Disconnected { was_refused } if is_connected => {
                if was_refused {
                    self.new_count = Some(self.lease.fruitless.saturating_sub(1));
                }
                self.link_failures += 1;
                self.disconnect(now, false);
            }
            Event::Full(is_full) => self.is_full = is_full,
            // A second signal ends the wait, and so does a database that is away.
            Event::Stop => {
                self.stop_by = Some(
                    now + if self.stop_by.is_some() || self.failures > 0 { 0 } else { self.limits.shutdown_timeout },
                )
            }
            Event::Connected | Event::Delivered(_) | Event::Cancelled | Event::Disconnected { .. } => {}
        }
    }

    pub fn advance(&mut self, now: Micros) {
        if self.lease.is_ours && now >= self.lease_until {
            self.lose_lease(now);
        }
        self.advance_link(now);
        let is_done = matches!(self.link, Link::Closed { .. }) && self.held.is_all_stored();
        let is_leaving = self.stop_by.is_some_and(|by| is_done || now >= by);
        if self.stop_by.is_some_and(|by| now >= by + BEAT) || (self.has_said_goodbye && self.request.is_none()) {
            return self.actions.push_back(Action::Exit);
        }
        if self.request.is_some() || (now < self.resume_at && !is_leaving) {
            return;
        }
        let (owner, is_taking) = (self.owner, self.is_taking());
        let request = if now >= self.renew_at || is_leaving {
            (self.has_said_goodbye, self.renew_at) =
                (is_leaving, now + if self.lease.is_ours { BEAT } else { STANDBY_BEAT });
            self.request = Some((now, owner, self.new_count));
            Request::Renew(Bid {
                owner,
                lease: if is_leaving { 0 } else { LEASE },
                is_taking,
                fruitless: self.new_count,
            })
        } else if self.held.has_batch() {
            self.request = Some((now, owner, None));
            let deliveries = self.held.take_batch(&self.limits);
            Request::Store {
                owner,
                number: self.lease.last_batch + 1,
                bookmark: self.bookmark_after(&deliveries),
                deliveries,
            }
        } else {
            return;
        };
        self.actions.push_back(Action::Ask(request));
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn next_deadline(&self, now: Micros) -> Option<Micros> {
        let link = match self.link {
            Link::Closed { until } => Some(until),
            Link::WindingDown { by } => Some(by.min(self.heard_at + QUIET)),
            _ => None,
        };
        let stops = self.stop_by.into_iter().flat_map(|by| [by, by + BEAT]);
        stops.chain(link).chain([self.lease_until, self.renew_at, self.resume_at]).filter(|&at| at > now).min()
    }

    pub fn is_owner(&self) -> bool {
        self.lease.is_ours
    }

    pub fn is_taking(&self) -> bool {
        !matches!(self.link, Link::Closed { .. } | Link::Connecting)
    }

    pub fn is_halted(&self) -> bool {
        self.lease.is_ours && self.lease.fruitless >= MAX_FRUITLESS && !self.is_taking()
    }

    /// Otherwise the broker's socket fills, and it waits.
    pub fn may_read(&self) -> bool {
        self.held.has_room(&self.limits)
    }

    fn advance_link(&mut self, now: Micros) {
        let wanted = match self.is_worn {
            _ if !self.lease.is_ours || self.lease.is_paused || self.is_full || self.stop_by.is_some() => 0,
            None | Some(true) => 1,
            Some(false) => self.limits.prefetch,
        };
        if self.link == Link::Consuming && wanted != self.prefetch {
            (self.link, self.heard_at) = (Link::WindingDown { by: now + LONGEST_WIND_DOWN }, now);
        }
        match self.link {
            Link::Closed { until } if wanted > 0 && now >= until && self.may_subscribe() => {
                let (is_stream, has_lost_deliveries) = (self.lease.bookmark.is_some(), self.has_lost_deliveries);
                self.link = Link::Connecting;
                self.actions.push_back(Action::Connect { is_stream, has_lost_deliveries });
            }
            Link::Closed { .. } => {}
            _ if self.stop_by.is_some_and(|by| now >= by) => self.disconnect(now, false),
            Link::Connecting | Link::Unrecorded if wanted == 0 => self.disconnect(now, false),
            Link::Unrecorded if self.new_count.is_none() => self.consume(now, wanted),
            Link::Consuming => {
                self.actions.extend(self.held.take_ack().map(Action::AckThrough));
                // The queue is empty, so this subscription has cost nothing.
                if self.is_worn.is_none() && self.lease.fruitless > 0 && now >= self.heard_at + BEAT / 2 {
                    (self.new_count, self.link_failures) = (Some(0), 0);
                }
            }
            Link::WindingDown { by }
                if self.held.unacked() >= self.prefetch.into() || now >= by.min(self.heard_at + QUIET) =>
            {
                self.link = Link::Cancelling;
                self.actions.push_back(Action::Cancel);
            }
            Link::Cancelled if self.held.is_all_stored() => {
                self.actions.extend(self.held.take_ack().map(Action::AckThrough));
                if wanted > 0 {
                    return self.consume(now, wanted);
                }
                self.new_count = Some(0);
                self.disconnect(now, true);
            }
            _ => {}
        }
    }

    fn may_subscribe(&self) -> bool {
        self.held.is_all_stored() && self.failures == 0 && self.new_count.is_none() && !self.is_halted()
    }

    fn consume(&mut self, now: Micros, prefetch: u16) {
        (self.link, self.prefetch, self.heard_at, self.has_lost_deliveries) = (Link::Consuming, prefetch, now, false);
        let from = self.lease.bookmark.filter(|_| self.is_worn.is_some()).map(|bookmark| bookmark.last.offset);
        self.actions.push_back(Action::Consume { prefetch, from });
    }

    fn delivered(&mut self, now: Micros, delivery: Delivery) {
        let is_first = self.is_worn.is_none();
        if is_first {
            (self.new_count, self.first_of_stream) = (None, Position::of(&delivery));
        }
        if self.prefetch == 1 {
            self.is_worn = Some(delivery.earlier_deliveries >= WORN);
        }
        self.heard_at = now;
        let finding = self.lease.bookmark.map_or(Finding::New, |bookmark| bookmark.judge(&delivery, is_first));
        self.actions.extend(matches!(finding, Finding::Gap | Finding::OtherStream).then_some(Action::Tell(finding)));
        match finding {
            Finding::New | Finding::Gap => self.held.add(delivery),
            Finding::Stored => self.new_count = Some(0),
            Finding::OtherStream => {
                (self.lease.bookmark, self.new_count) = (None, Some(0));
                self.disconnect(now, false);
            }
        }
    }

    fn renewed(&mut self, now: Micros, renewal: Option<Renewal>) {
        let (asked_at, owner, count) = self.request.take().expect("a request is under way");
        let Some(renewal) = renewal else {
            self.renew_at = now;
            return self.fail(now);
        };
        if !self.held.has_batch() {
            self.failures = 0;
        }
        if owner != self.owner || !(renewal.is_ours || self.lease.is_ours) {
            return;
        }
        if !renewal.is_ours {
            return self.lose_lease(now);
        }
        // Whether a batch that failed was stored is for its next try to find out.
        let Renewal { last_batch, bookmark, .. } = if self.lease.is_ours { self.lease } else { renewal };
        (self.lease, self.lease_until) = (Renewal { last_batch, bookmark, ..renewal }, asked_at + LEASE);
        self.new_count.take_if(|wanted| Some(*wanted) == count);
    }

    fn stored(&mut self, now: Micros, is_ours: Option<bool>, batch: Vec<Delivery>) {
        let (_, owner, _) = self.request.take().expect("a request is under way");
        match is_ours {
            _ if owner != self.owner => {}
            None => {
                self.held.failed(batch);
                self.fail(now);
            }
            Some(false) => self.lose_lease(now),
            Some(true) => {
                self.held.stored(&batch);
                self.lease.bookmark = self.bookmark_after(&batch);
                (self.lease.last_batch, self.lease.fruitless) = (self.lease.last_batch + 1, 0);
                (self.failures, self.link_failures) = (0, 0);
            }
        }
    }

    fn bookmark_after(&self, batch: &[Delivery]) -> Option<Bookmark> {
        Some(Bookmark { first: self.first_of_stream?, last: Position::of(batch.last()?)? })
    }

    fn fail(&mut self, now: Micros) {
        self.resume_at = now + retry_pause(self.failures, &mut self.random);
        self.failures += 1;
    }

    /// Another replica may be waiting for these deliveries to come back to the queue.
    fn lose_lease(&mut self, now: Micros) {
        self.disconnect(now, false);
        (self.held, self.lease, self.new_count) = Default::default();
        self.owner = self.random.i64(..);
    }

    fn disconnect(&mut self, now: Micros, is_clean: bool) {
        if !matches!(self.link, Link::Closed { .. }) {
            self.actions.push_back(Action::Disconnect { is_clean });
        }
        if self.link == Link::Unrecorded {
            self.new_count = self.new_count.map(|count| count.saturating_sub(1));
        }
        let pause = retry_pause(self.link_failures, &mut self.random);
        self.has_lost_deliveries |= !is_clean && self.is_taking();
        (self.link, self.is_worn, self.renew_at) = (Link::Closed { until: now + pause }, None, now);
        self.held.disconnect();
    }
}
