//! What the driver tells the outbox, and what it is asked to do.

use super::{
    Call, Hints, LinkState, Owed, Read, Renewal, ReplayStep, Reply, Sweep, Write, Written,
    share::Slots,
    streams::{Answer, Doubt, News, Order, Step},
};
use crate::message::{BrokerId, Failure, Micros, Outcome, Row, RowId};

/// `None` in an answer means that the database failed to give one.
pub enum Event {
    Read(Option<Reply>),
    Swept(Option<Hints>),
    Written(Option<Written>),
    Renewed(Option<Renewal>),
    Replayed(Option<Owed>),
    Numbers(Option<Answer>),
    Stream(News),
    Settled(RowId, Outcome),
    Link(BrokerId, LinkState),
    /// A row that the sink put off may go now.
    SinkHasRoom,
    Inserted,
    /// A producer has left a note about a row.
    Noted,
    /// A command has changed rows.
    Changed,
    WakeupsWork(bool),
    /// How many rows of the whole table could go now.
    Counted(u64),
    Stop,
}

/// The first six are each answered by an `Event` before another of their kind is asked for.
pub enum Action {
    Read(Read),
    Sweep(Sweep),
    Write(Write),
    Call(Call),
    Replay(ReplayStep),
    Numbers(Step),
    Stream(Order),
    /// The sink is to give up on these publishes, as silent.
    Recall(BrokerId, Vec<RowId>),
    /// The producers may be spared their wake-ups for a moment.
    Hush,
    /// This replica now publishes these slots.
    Serve(Slots),
    Tell(Settled),
    TellReplayed,
    TellDoubt(String, Doubt),
    Exit(Ending),
}

/// A row whose outcome is decided, for metrics and logs.
pub struct Settled {
    pub row: Box<Row>,
    pub took: Micros,
    pub failure: Option<Failure>,
    pub is_dead: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Stopped,
    Emptied,
    /// Some publishes were not confirmed and marked in time.
    Unsettled,
    /// A one-off run has waited long enough for a server.
    GaveUp,
}
