//! Which channel a row takes, and whose fault it is when a publish fails. No I/O and no clock.
//!
//! The broker names no culprit when a publish closes a channel or the connection. So whatever might
//! do that goes on a *solo* channel, which carries one publish at a time: the first message to an
//! exchange, an unusually large one, and each row that was unconfirmed when a channel closed. So does
//! a probe that may never be confirmed, as a solo channel can be closed at no cost to the others.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    message::{DestinationId, Failure, MILLISECOND, Micros, Outcome, PublishId, Reason, Row, SECOND, Scope},
    outbox::sink::{Manner, Offer},
};

pub type ChannelNumber = usize;
pub const MAIN: ChannelNumber = 0;
/// How many routes of a new exchange are tried at once.
const TRIALS: usize = 4;
const MAX_SOLO_CHANNELS: usize = 48;
/// When every solo channel has been busy for this long, another is opened.
const SOLO_WAIT: Micros = 50 * MILLISECOND;
/// A broker that has not objected to a publish by now has taken it in.
const OBJECTION_TIME: Micros = SECOND;
/// The broker tells of an alarm only in answer to a publish. So after a quiet spell one row goes
/// ahead, and the others stay where an edit can still reach them.
const QUIET_SPELL: Micros = SECOND;
const ALARM_WAIT: Micros = 200 * MILLISECOND;
/// How long the other publishes get to finish before a connection is replaced.
const DRAIN_TIME: Micros = 250 * MILLISECOND;
const ALWAYS_ACCEPTED_BYTES: usize = 1 << 20;
const MAX_EXCHANGES: usize = 4096;
const MAX_SUSPECTS: usize = 200_000;

/// What the wire says of a publish.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Acked,
    Returned(String),
    Nacked,
    /// Because of this publish or another on its channel.
    ChannelClosed(Closure, String),
    ConnectionLost,
    /// We closed its channel or its connection.
    Abandoned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Closure {
    NoSuchExchange,
    Forbidden(Scope),
    Other,
}

#[derive(Debug, PartialEq)]
pub enum Order {
    /// Whatever is unconfirmed on a channel of that number is abandoned.
    Open(ChannelNumber),
    HangUp,
}

enum Solo {
    Wanted,
    Opening,
    Free,
    Busy(Trial),
}

struct Trial {
    id: PublishId,
    since: Micros,
    exchange: DestinationId,
    route: DestinationId,
    bytes: usize,
}

#[derive(Default)]
struct Suspect {
    closed_a_channel: bool,
    losses: u32,
    losses_alone: u32,
    /// `Blame::answers` when it was last seen among the others.
    answers_before: u64,
    not_before: Micros,
}

/// What holds for one connection.
#[derive(Default)]
struct Connection {
    main_is_open: bool,
    main_is_wanted: bool,
    on_main: usize,
    solos: Vec<Solo>,
    proven: FxHashSet<DestinationId>,
    largest_proven_bytes: usize,
    last_active_at: Micros,
    paused_until: Micros,
    isolating_since: Option<Micros>,
    /// A row that may close the connection, with nothing sent after it.
    alone: Option<PublishId>,
    recalled: FxHashSet<PublishId>,
    hang_up_at: Option<Micros>,
}

#[derive(Default)]
pub struct Blame {
    /// How long a missing exchange is believed to stay missing. Asking costs a channel each time.
    belief: Micros,
    connection: Connection,
    missing: FxHashMap<DestinationId, (Micros, String)>,
    suspects: FxHashMap<PublishId, Suspect>,
    answers: u64,
    /// With `answers` at that time.
    last_lost_alone: Option<(PublishId, u64)>,
    room_at: Option<Micros>,
}

impl Blame {
    pub fn new(initial_backoff: Micros) -> Self {
        Self { belief: (initial_backoff / 2).min(SECOND), ..Self::default() }
    }

    /// The main channel and one solo channel are open.
    pub fn connected(&mut self, now: Micros) {
        self.connection =
            Connection { main_is_open: true, solos: vec![Solo::Free], last_active_at: now, ..Connection::default() };
    }

    /// `sent` must follow if the row is published.
    pub fn place(&mut self, now: Micros, id: PublishId, row: &Row, manner: Manner) -> Result<ChannelNumber, Offer> {
        let (connection, exchange) = (&self.connection, Scope::Exchange.destination_of(&row.message));
        if !connection.main_is_open || connection.hang_up_at.is_some() {
            return Err(Offer::Full);
        }
        if now < connection.paused_until {
            return Err(self.put_off(connection.paused_until, Offer::Full));
        }
        if let Some((_, error)) = self.missing.get(&exchange).filter(|(until, _)| now < *until) {
            return Err(Offer::Refused(Failure::new(Reason::Rejected, error)));
        }
        let suspect = self.suspects.get(&id);
        let trials = || connection.trials().filter(|trial| trial.exchange == exchange);
        // One that is silent shows nothing, but several cannot all be waited for.
        let proven_at = || trials().nth(TRIALS - 1).map(|trial| trial.since + OBJECTION_TIME);
        let is_proven = connection.proven.contains(&exchange) || proven_at().is_some_and(|at| now >= at);
        let needs_own_channel = manner.may_be_silent
            || row.message.body.len() > connection.largest_proven_bytes.max(ALWAYS_ACCEPTED_BYTES)
            || suspect.is_some_and(|suspect| suspect.closed_a_channel || suspect.must_go_alone());
        if is_proven && !needs_own_channel {
            return Ok(MAIN);
        }
        // Order holds within a channel only.
        if manner.follows {
            return Err(Offer::AfterItsLane);
        }
        if let Some(suspect) = suspect.filter(|suspect| now < suspect.not_before) {
            return Err(Offer::NotBefore(suspect.not_before));
        }
        if !(is_proven || manner.may_be_silent) {
            let route = Scope::Route.destination_of(&row.message);
            // A silent trial may be a replay's or another outbox's, of which this row's window learns nothing.
            let of_route = trials().filter(|trial| trial.route == route).map(|trial| trial.since + 2 * OBJECTION_TIME);
            if let Some(at) = proven_at().or(of_route.max().filter(|&at| now < at)) {
                return Err(self.put_off(at, Offer::Later));
            }
        }
        let must_go_alone = suspect.is_some_and(Suspect::must_go_alone);
        let channel = self.free_solo(now)?;
        let connection = &mut self.connection;
        if must_go_alone
            && (connection.on_main > 0 || connection.trials().any(|trial| now - trial.since < OBJECTION_TIME))
        {
            let until = *connection.isolating_since.get_or_insert(now) + OBJECTION_TIME;
            if now < until {
                return Err(self.put_off(until, Offer::Full));
            }
        }
        Ok(channel)
    }

    pub fn sent(&mut self, now: Micros, id: PublishId, row: &Row, channel: ChannelNumber, manner: Manner) {
        let connection = &mut self.connection;
        if !manner.may_be_silent && now - std::mem::replace(&mut connection.last_active_at, now) > QUIET_SPELL {
            connection.paused_until = now + ALARM_WAIT;
        }
        connection.alone = None;
        if channel == MAIN {
            return connection.on_main += 1;
        }
        let message = &row.message;
        if self.suspects.get(&id).is_some_and(Suspect::must_go_alone) {
            connection.alone = Some(id);
            (connection.paused_until, connection.isolating_since) = (now + OBJECTION_TIME, None);
        }
        let ([exchange, route], bytes) =
            ([Scope::Exchange, Scope::Route].map(|scope| scope.destination_of(message)), message.body.len());
        connection.solos[channel - 1] = Solo::Busy(Trial { id, since: now, exchange, route, bytes });
    }

    pub fn judge(&mut self, now: Micros, channel: ChannelNumber, id: PublishId, fate: Fate) -> Outcome {
        let connection = &mut self.connection;
        let is_closed = matches!(fate, Fate::ChannelClosed(..));
        let trial = if channel == MAIN {
            connection.on_main -= 1;
            None
        } else {
            self.room_at = Some(now);
            let next = if fate == Fate::Abandoned {
                Solo::Opening
            } else if is_closed {
                Solo::Wanted
            } else {
                Solo::Free
            };
            match std::mem::replace(&mut connection.solos[channel - 1], next) {
                Solo::Busy(trial) => Some(trial),
                _ => unreachable!("a solo channel answers only for its trial"),
            }
        };
        let was_recalled = !connection.recalled.is_empty() && connection.recalled.remove(&id);
        if !matches!(fate, Fate::ConnectionLost | Fate::Abandoned) {
            (connection.last_active_at, connection.paused_until) = (now, 0);
            self.answers += 1;
        }
        if matches!(fate, Fate::Acked | Fate::Returned(_) | Fate::Nacked) {
            self.taken_in(id, trial.as_ref());
        }
        match (fate, trial) {
            (Fate::Acked, _) => Outcome::Confirmed,
            (Fate::Returned(error), _) => Outcome::RowFault(Failure::new(Reason::Returned, error)),
            (Fate::Nacked, _) => {
                let failure = Failure::new(Reason::Nacked, "nacked by the broker: a queue is full or unavailable");
                Outcome::DestinationFault(Scope::Route, failure)
            }
            (Fate::ChannelClosed(closure, error), Some(trial)) => self.closed_by(now, &trial, closure, error),
            (Fate::ChannelClosed(..), None) => {
                let connection = &mut self.connection;
                connection.main_is_wanted |= std::mem::take(&mut connection.main_is_open);
                connection.proven.clear();
                connection.largest_proven_bytes = 0;
                self.suspect(id).closed_a_channel = true;
                Outcome::LinkFault
            }
            (Fate::Abandoned | Fate::ConnectionLost, _) if was_recalled => {
                Outcome::DestinationFault(Scope::Route, Failure::new(Reason::Timeout, "no confirm came in time"))
            }
            (Fate::Abandoned, _) => Outcome::LinkFault,
            (Fate::ConnectionLost, _) => self.lost_with(now, id),
        }
    }

    /// A silent queue can stop the broker from reading the connection, so the main channel is not enough.
    pub fn recall(&mut self, now: Micros, ids: impl IntoIterator<Item = PublishId>) {
        let connection = &mut self.connection;
        connection.recalled.extend(ids);
        if connection.recalled_on_main() > 0 {
            connection.hang_up_at.get_or_insert(now + DRAIN_TIME);
        }
    }

    pub fn next_order(&mut self, now: Micros) -> Option<Order> {
        let connection = &mut self.connection;
        if let Some(at) = connection.hang_up_at {
            match connection.recalled_on_main() {
                0 => (connection.hang_up_at, self.room_at) = (None, Some(now)),
                recalled if now >= at || recalled == connection.on_main => return Some(Order::HangUp),
                _ => {}
            }
        }
        if std::mem::take(&mut connection.main_is_wanted) {
            return Some(Order::Open(MAIN));
        }
        let is_to_be_opened = |solo: &Solo| match solo {
            Solo::Busy(trial) => connection.recalled.contains(&trial.id),
            other => matches!(other, Solo::Wanted),
        };
        let place = connection.solos.iter().position(is_to_be_opened)?;
        if let Solo::Wanted = connection.solos[place] {
            connection.solos[place] = Solo::Opening;
        }
        Some(Order::Open(place + 1))
    }

    pub fn opened(&mut self, now: Micros, channel: ChannelNumber) {
        match channel {
            MAIN => self.connection.main_is_open = true,
            solo => self.connection.solos[solo - 1] = Solo::Free,
        }
        self.room_at = Some(now);
    }

    /// True once when a row that was put off may go.
    pub fn take_room(&mut self, now: Micros) -> bool {
        self.room_at.take_if(|at| *at <= now).is_some()
    }

    pub fn next_deadline(&self) -> Option<Micros> {
        self.room_at.into_iter().chain(self.connection.hang_up_at).min()
    }

    fn put_off(&mut self, until: Micros, offer: Offer) -> Offer {
        self.room_at = Some(self.room_at.map_or(until, |at| at.min(until)));
        offer
    }

    fn free_solo(&mut self, now: Micros) -> Result<ChannelNumber, Offer> {
        let connection = &mut self.connection;
        if let Some(place) = connection.solos.iter().position(|solo| matches!(solo, Solo::Free)) {
            return Ok(place + 1);
        }
        let may_grow =
            connection.trials().count() == connection.solos.len() && connection.solos.len() < MAX_SOLO_CHANNELS;
        match connection.trials().map(|trial| trial.since + SOLO_WAIT).max().filter(|_| may_grow) {
            Some(at) if now < at => return Err(self.put_off(at, Offer::Later)),
            Some(_) => connection.solos.push(Solo::Wanted),
            None => {}
        }
        Err(Offer::Later)
    }

    fn taken_in(&mut self, id: PublishId, trial: Option<&Trial>) {
        if !self.suspects.is_empty() {
            self.suspects.remove(&id);
        }
        let (connection, Some(trial)) = (&mut self.connection, trial) else { return };
        if connection.proven.len() >= MAX_EXCHANGES {
            connection.proven.clear();
        }
        connection.proven.insert(trial.exchange);
        connection.largest_proven_bytes = connection.largest_proven_bytes.max(trial.bytes);
    }

    fn closed_by(&mut self, now: Micros, trial: &Trial, closure: Closure, error: String) -> Outcome {
        if let Closure::NoSuchExchange | Closure::Forbidden(Scope::Exchange) = closure {
            self.connection.proven.remove(&trial.exchange);
            self.suspects.remove(&trial.id);
        } else {
            self.suspect(trial.id).closed_a_channel = true;
        }
        if closure == Closure::NoSuchExchange {
            if self.missing.len() >= MAX_EXCHANGES {
                self.missing.clear();
            }
            self.missing.insert(trial.exchange, (now + self.belief, error.clone()));
        }
        match closure {
            Closure::Forbidden(scope) => Outcome::DestinationFault(scope, Failure::new(Reason::Rejected, error)),
            Closure::NoSuchExchange | Closure::Other => Outcome::RowFault(Failure::new(Reason::Rejected, error)),
        }
    }

    /// One loss is an outage. After two the row goes alone, and it is to blame if that fails twice
    /// although other rows have got through meanwhile. With none to show that, it is still an outage.
    fn lost_with(&mut self, now: Micros, id: PublishId) -> Outcome {
        let (answers, was_alone) = (self.answers, self.connection.alone == Some(id));
        // Two rows in turn that each end a connection, with no answer between, are an outage too.
        let is_outage = was_alone
            && self.last_lost_alone.replace((id, answers)).is_some_and(|last| last.0 != id && last.1 == answers);
        let suspect = self.suspect(id);
        suspect.losses += 1;
        if !was_alone || is_outage {
            suspect.answers_before = answers;
        }
        if !was_alone {
            return Outcome::LinkFault;
        }
        suspect.losses_alone += 1;
        if suspect.losses_alone < 2 || answers == suspect.answers_before {
            suspect.not_before = now + ((100 * MILLISECOND) << suspect.losses_alone.min(8));
            return Outcome::LinkFault;
        }
        (suspect.answers_before, suspect.losses_alone) = (answers, 0);
        Outcome::RowFault(Failure::new(
            Reason::Rejected,
            "the connection to the broker closes each time this row is sent",
        ))
    }

    fn suspect(&mut self, id: PublishId) -> &mut Suspect {
        if self.suspects.len() >= MAX_SUSPECTS {
            self.suspects.clear();
        }
        self.suspects.entry(id).or_default()
    }
}

impl Suspect {
    fn must_go_alone(&self) -> bool {
        self.losses >= 2
    }
}

impl Connection {
    fn trials(&self) -> impl Iterator<Item = &Trial> {
        self.solos.iter().filter_map(|solo| if let Solo::Busy(trial) = solo { Some(trial) } else { None })
    }

    fn recalled_on_main(&self) -> usize {
        self.recalled.len() - self.trials().filter(|trial| self.recalled.contains(&trial.id)).count()
    }
}
