//! One replica: its outbox, and the statements and publishes that it has under way.

use std::collections::HashSet;

use super::{
    DATABASE_EPOCH, Health, Promises, World, streams,
    table::Nature,
    wire::{PARTNER_EXCHANGE, Publish, Wire, publish_id},
};
use crate::{
    amqp::publish::blame::{ChannelNumber, Closure, Fate},
    message::{BrokerId, MILLISECOND, Micros, RowId, SECOND, Scope},
    outbox::{Action, Broker, Brokers, Ending, Event, LinkState, Outbox, ReplayStep},
    pattern::Pattern,
};

enum Statement {
    Asked(Action),
    Answered(Event),
}

pub struct Replica {
    outbox: Outbox,
    pub wires: Vec<Wire>,
    pub events: Vec<Event>,
    /// Each with the time at which it moves on.
    statements: Vec<(Micros, Statement)>,
    /// Rows that arrived through this replica and whose outcomes it has not tried to write.
    at_risk: HashSet<RowId>,
    deadline: Micros,
    rouses_at: Option<Micros>,
    spins: u32,
    pub is_stopping: bool,
    pub lacks_streams: bool,
    pub paused_until: Micros,
    pub reads_fail_until: Micros,
    pub writes_fail_until: Micros,
}

impl Replica {
    pub fn partitions(&self, now: Micros) -> usize {
        self.outbox.partitions(now)
    }

    pub fn next_moment(&self, now: Micros) -> Micros {
        let statements = self.statements.iter().map(|(at, _)| *at).chain((!self.events.is_empty()).then_some(now));
        let times = statements.chain(self.wires.iter().filter_map(|wire| wire.next_moment(now)));
        times.fold(self.deadline, Micros::min).max(self.paused_until)
    }

    /// A rest that is not called off ends like a stop.
    pub fn rest_for_a_moment(&mut self, now: Micros) {
        self.outbox.rest(now);
        self.rouses_at = Some(now + (now % 7) * 2 * MILLISECOND);
        self.deadline = now;
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = &Publish> {
        self.wires.iter().flat_map(Wire::unconfirmed)
    }

    fn follow_orders(&mut self, now: Micros) {
        self.wires.iter_mut().for_each(|wire| wire.follow_orders(now));
    }
}

impl World {
    pub(super) fn new_replica(&mut self) -> Replica {
        let names: Vec<_> =
            streams::NAMES.map(String::from).into_iter().filter(|_| self.scenario.has_streams).collect();
        let policy = self.scenario.policy;
        let broker =
            |exchanges| Broker { exchanges, confirm_timeout: policy.confirm_timeout, health: Default::default() };
        let patterns = [Vec::new(), vec![Pattern(PARTNER_EXCHANGE.into())]];
        let brokers = Brokers(patterns.into_iter().take(policy.brokers).map(broker).collect());
        Replica {
            outbox: Outbox::new(self.now, policy, brokers, &names, Box::new(streams::encode), self.random.u64(..)),
            wires: (0..policy.brokers).map(|broker| Wire::new(broker, policy.backoff.initial)).collect(),
            events: Vec::new(),
            statements: Vec::new(),
            at_risk: HashSet::new(),
            deadline: 0,
            rouses_at: None,
            spins: 0,
            is_stopping: false,
            lacks_streams: false,
            paused_until: 0,
            reads_fail_until: 0,
            writes_fail_until: 0,
        }
    }

    pub(super) fn replace_replica(&mut self, index: usize) {
        self.replicas[index] = self.new_replica();
        self.streams.links.iter_mut().for_each(|link| _ = link.replica.take_if(|owner| *owner == index));
    }

    pub(super) fn step_replica(&mut self, index: usize) {
        let now = self.now;
        let due: Vec<_> = self.replicas[index].statements.extract_if(.., |(at, _)| *at <= now).collect();
        for (_, statement) in due {
            match statement {
                Statement::Answered(event) => self.replicas[index].events.push(event),
                Statement::Asked(action) => {
                    let (event, at) = (self.execute(index, action), now + self.latency());
                    self.replicas[index].statements.push((at, Statement::Answered(event)));
                }
            }
        }
        if self.replicas[index].paused_until <= now {
            (0..self.scenario.policy.brokers).for_each(|broker| self.step_broker(index, broker));
            self.drive(index);
        }
    }

    fn drive(&mut self, index: usize) {
        let (now, scenario) = (self.now, self.scenario);
        let replica = &mut self.replicas[index];
        if replica.rouses_at.take_if(|at| *at <= now).is_some() && replica.outbox.rouse() {
            replica.deadline = now;
        }
        replica.follow_orders(now);
        replica.events.extend(replica.wires.iter_mut().flat_map(|wire| wire.events.drain(..)));
        if replica.events.is_empty() && now < replica.deadline {
            return;
        }
        for event in std::mem::take(&mut replica.events) {
            if let Event::Settled(id, outcome) = &event
                && *outcome != crate::message::Outcome::Confirmed
            {
                replica.at_risk.remove(id);
            }
            replica.outbox.handle(now, event);
        }
        replica.outbox.advance(now, &mut replica.wires);
        for publish in replica.wires.iter_mut().flat_map(|wire| wire.just_written.drain(..)) {
            self.promises.written(now, DATABASE_EPOCH + now, publish.content);
        }
        let unconfirmed = replica.unconfirmed().map(|publish| publish.content);
        self.promises.check_stop(&self.table.orders, replica.outbox.stopped_for(), unconfirmed);
        let sizes: Vec<usize> = replica.unconfirmed().map(|publish| publish.bytes).collect();
        // Marks for an earlier server are void, and their rows are that fault's duplicates.
        Promises::check_risk(
            &scenario,
            &sizes,
            if scenario.reuses_ids || self.table.server > 1 { 0 } else { replica.at_risk.len() },
        );

        while let Some(action) = self.replicas[index].outbox.next_action() {
            match action {
                Action::Recall(broker, ids) => {
                    self.replicas[index].wires[broker].blame.recall(now, ids.into_iter().map(publish_id))
                }
                Action::Hush | Action::Serve(_) | Action::Tell(_) | Action::TellReplayed | Action::TellDoubt(..) => {}
                Action::Stream(order) => self.carry_out(index, order),
                Action::Exit(ending) => {
                    let may_be_stuck = scenario.has_outages || scenario.has_bad_routes || scenario.reuses_ids;
                    assert!(ending == Ending::Stopped || may_be_stuck, "promise 2: a clean stop ended as {ending:?}");
                    return self.replace_replica(index);
                }
                statement => {
                    let at = now + self.latency();
                    self.replicas[index].statements.push((at, Statement::Asked(statement)));
                }
            }
        }
        let replica = &mut self.replicas[index];
        replica.deadline = replica.outbox.next_deadline(now).unwrap_or(Micros::MAX);
        replica.spins = if replica.deadline > now { 0 } else { replica.spins + 1 };
        assert!(replica.spins < 100, "promise 5: the driver spins");
        replica.follow_orders(now);
    }

    fn latency(&mut self) -> Micros {
        let is_slow = self.is_stormy && self.scenario.has_outages && self.random.u8(..) == 0;
        self.random.i64(0..if is_slow { 2 * SECOND } else { 3 * MILLISECOND })
    }

    /// A statement that fails may have taken effect all the same.
    fn execute(&mut self, index: usize, action: Action) -> Event {
        let (now, scenario, replica) = (DATABASE_EPOCH + self.now, self.scenario, &mut self.replicas[index]);
        let is_astray =
            self.now < self.promises.split_until && self.random.bool() && !matches!(action, Action::Call(_));
        let table = if is_astray { &mut self.old_primary } else { &mut self.table };
        let is_heard = !(self.is_stormy && scenario.has_outages && self.random.u8(..100) == 0);
        self.statements += 1;
        match action {
            Action::Read(_) if self.now < replica.reads_fail_until => Event::Read(None),
            Action::Write(_) if self.now < replica.writes_fail_until => Event::Written(None),
            Action::Read(read) => {
                Promises::check_read(&scenario, &read);
                Event::Read(Some(table.read(now, &read)).filter(|_| is_heard))
            }
            Action::Sweep(sweep) => Event::Swept(Some(table.sweep(now, sweep)).filter(|_| is_heard)),
            Action::Replay(step) => {
                if let ReplayStep::Write { replay, server, sent, .. } = &step {
                    let owed = sent.iter().filter_map(|id| table.replay_rows.get(&(*replay, *id)));
                    owed.filter(|_| *server == table.server).for_each(|row| self.promises.marked(row));
                    sent.iter().for_each(|id| _ = replica.at_risk.remove(id));
                }
                Event::Replayed(table.replay_step(step).filter(|_| is_heard))
            }
            Action::Numbers(step) => Event::Numbers(table.stream_step(now, step).filter(|_| is_heard)),
            Action::Call(call) => Event::Renewed(
                table.call(now, call, scenario.partitions, replica.outbox.reach(self.now)).filter(|_| is_heard),
            ),
            Action::Write(write) => {
                for record in write.records.iter().filter(|_| write.server == table.server) {
                    let row = table
                        .rows
                        .get(&record.ticket.id)
                        .filter(|row| !row.is_published && row.version == record.ticket.version);
                    row.into_iter().for_each(|row| Promises::recorded(&scenario, row, record));
                }
                let Some((written, marked)) = table.write(&write) else { return Event::Written(None) };
                marked.iter().for_each(|row| self.promises.marked(row));
                let is_refused = |id: &RowId| written.refused.iter().any(|refusal| refusal.0 == *id);
                let marks = write.marks.iter().map(|mark| mark.ticket.id).filter(|id| !is_refused(id));
                marks
                    .chain(write.records.iter().map(|record| record.ticket.id))
                    .for_each(|id| _ = replica.at_risk.remove(&id));
                Event::Written(Some(written).filter(|_| is_heard))
            }
            _ => unreachable!("the others are no statements"),
        }
    }

    fn step_broker(&mut self, index: usize, broker: BrokerId) {
        let (now, replica) = (self.now, &mut self.replicas[index]);
        if replica.wires[broker].channels.is_empty() {
            replica.wires[broker].blocked_until = None;
            if now >= replica.wires[broker].connects_at {
                replica.wires[broker].connect(now);
            }
            return;
        }
        if replica.wires[broker].blocked_until.take_if(|until| *until <= now).is_some() {
            replica.wires[broker].events.push(Event::Link(broker, LinkState::Up));
        }
        // A queue that comes back confirms what it has.
        for number in 0..replica.wires[broker].channels.len() {
            for place in 0..self.replicas[index].wires[broker].channels[number].unanswered.len() {
                let (publish, fate) = self.replicas[index].wires[broker].channels[number].unanswered[place].clone();
                let route = self.promises.contents[&publish.content].route;
                if fate.is_none() && self.routes[route].health != Health::Silent {
                    self.deliver(index, publish);
                    self.replicas[index].wires[broker].channels[number].unanswered[place].1 = Some(Fate::Acked);
                }
            }
        }
        for _ in 0..self.random.usize(1..6) {
            let replica = &self.replicas[index];
            let busy = replica.wires[broker].busy_channels();
            if let Some(number) = self.random.choice(busy).filter(|_| replica.wires[broker].blocked_until.is_none()) {
                self.step_channel(index, broker, number);
            }
        }
    }

    fn step_channel(&mut self, index: usize, broker: BrokerId, number: ChannelNumber) {
        let (now, wire) = (self.now, &mut self.replicas[index].wires[broker]);
        let channel = &mut wire.channels[number];
        let answerable = (0..channel.unanswered.len()).filter(|&place| channel.unanswered[place].1.is_some());
        if let Some(place) = self.random.choice(answerable.collect::<Vec<_>>()).filter(|_| self.random.bool()) {
            let (publish, fate) = channel.unanswered.remove(place);
            return wire.answer(now, number, publish.id, fate.expect("it is answerable"));
        }
        if std::mem::take(&mut channel.is_opening) {
            return wire.blame.opened(now, number);
        }
        let Some(&publish) = channel.unread.front() else { return };
        let row = &self.promises.contents[&publish.content];
        let (route, closed) = (&mut self.routes[row.route], |closure| Fate::ChannelClosed(closure, String::new()));
        let fate = match (row.nature, route.health) {
            (Nature::Invalid, _) => panic!("{row:?} was sent"),
            (nature, _) if nature == Nature::ClosesConnection || now < self.drops_connections_until => {
                self.replicas[index].wires[broker].connects_at = now + 50 * MILLISECOND;
                return self.replicas[index].wires[broker].hang_up(now, &Fate::ConnectionLost);
            }
            (Nature::MissingExchange, _) => return wire.close_channel(now, number, &closed(Closure::NoSuchExchange)),
            (_, Health::Forbidden) => {
                let scope = if row.route == 0 { Scope::Exchange } else { Scope::Route };
                return wire.close_channel(now, number, &closed(Closure::Forbidden(scope)));
            }
            (Nature::ClosesChannel, _) => return wire.close_channel(now, number, &closed(Closure::Other)),
            (Nature::Unroutable, _) if self.is_stormy && self.random.bool() => Some(Fate::Returned(String::new())),
            (_, Health::Full) => {
                route.refusals += 1;
                Promises::check_refusals(&self.scenario, route.refusals, now - route.since);
                Some(Fate::Nacked)
            }
            (_, Health::Silent) => None,
            (_, Health::Well) => Some(Fate::Acked),
        };
        if fate == Some(Fate::Acked) {
            self.deliver(index, publish);
        }
        let channel = &mut self.replicas[index].wires[broker].channels[number];
        channel.unread.pop_front();
        channel.unanswered.push((publish, fate));
    }

    fn deliver(&mut self, index: usize, publish: Publish) {
        self.promises.delivered(&self.scenario, &self.table, publish.content);
        self.replicas[index].at_risk.insert(publish.id);
    }
}
