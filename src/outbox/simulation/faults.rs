//! What producers, operators and bad luck do to the world.

use super::{
    DATABASE_EPOCH, Edits, Health, ROUTES, World,
    streams::STREAM_ROUTES,
    table::{Nature, Stored, Transaction},
};
use crate::{
    amqp::publish::blame::Fate,
    message::{MILLISECOND, Micros, RowId, SECOND},
    outbox::{Event, LinkState, Pause},
};

const TOMORROW: i64 = DATABASE_EPOCH + 86_400 * SECOND;

impl World {
    pub(super) fn produce(&mut self) {
        let mut rows = Vec::new();
        let count = if self.random.u8(..30) == 0 { 40 } else { self.random.usize(1..5) };
        for _ in 0..count {
            // The product favours low keys, which makes them hot. Writers of a key take turns.
            let key = (self.random.f64() * self.random.f64() * self.scenario.keys as f64) as i64;
            let key = Some(key).filter(|&key| self.random.u8(..6) > 0 && !self.table.is_locked(key));
            let nature = match self.random.u16(..400) {
                _ if !self.scenario.has_bad_rows => Nature::Good,
                0..20 => Nature::Unroutable,
                20..30 => Nature::Unmarkable,
                30 => Nature::MissingExchange,
                31 => Nature::ClosesChannel,
                32 => Nature::ClosesConnection,
                33 => Nature::Invalid,
                _ => Nature::Good,
            };
            // Most keys keep to one route, or a bad route would soon hold them all.
            let route = key.filter(|_| self.random.u8(..50) > 0).map_or(self.random.usize(..), |key| key as usize);
            let is_streamed = self.scenario.has_streams && STREAM_ROUTES.contains(&(route % ROUTES));
            let nature = if is_streamed && !matches!(nature, Nature::Invalid | Nature::Unmarkable) {
                Nature::Good
            } else {
                nature
            };
            self.serials += 1;
            let row = Stored {
                is_streamed,
                serial: self.serials,
                content: self.serials,
                version: 0,
                replay: None,
                key,
                route: route % ROUTES,
                bytes: if self.random.u8(..30) == 0 { 5000 } else { self.random.usize(..100) },
                nature,
                available_at: match self.random.u8(..100) {
                    0..4 => self.later(5 * SECOND),
                    4 if self.scenario.edits != Edits::None => TOMORROW,
                    _ => 0,
                },
                is_published: false,
                record: None,
            };
            self.promises.contents.insert(row.content, row.clone());
            self.table.last_id += 1;
            rows.push((self.table.last_id, row));
        }
        self.table.open.push(Transaction { number: self.serials, xid: None, rows });
    }

    /// The oldest of several is seldom picked, and so becomes a long transaction.
    pub(super) fn end_a_transaction(&mut self) {
        let open = self.table.open.len();
        let is_patient = self.is_stormy && self.random.u8(..20) > 0;
        let Some(index) = self.random.choice(usize::from(is_patient && self.scenario.keys % 2 == 0).min(open)..open)
        else {
            return;
        };
        let xid = self.table.open[index].xid.unwrap_or_else(|| self.table.new_xid());
        self.table.open[index].xid = Some(xid);
        if self.random.bool() {
            return;
        }
        let transaction = self.table.open.remove(index);
        if self.random.u8(..10) > 0 {
            let rows = transaction.rows.into_iter().map(|(id, row)| (id, Stored { version: xid as u32, ..row }));
            self.table.rows.extend(rows);
            let woken = self.replicas.iter_mut().filter(|_| self.random.bool());
            woken.for_each(|replica| replica.events.push(Event::Inserted));
        }
    }

    pub(super) fn edit(&mut self) {
        let database_time = DATABASE_EPOCH + self.now;
        let may_edit = |row: &Stored| self.scenario.edits == Edits::Any || row.available_at > database_time;
        let ids = self.table.pending(RowId::MIN, RowId::MAX).filter(|(_, row)| may_edit(row)).map(|(id, _)| id);
        let Some(id) = self.random.choice(ids.collect::<Vec<_>>()) else { return };
        self.edit_row(id);
    }

    /// Only the notes about these can bring them, or their keys, back to the reader.
    pub(super) fn cancel_or_advance_tomorrows_rows(&mut self) {
        while let Some(id) = self.table.rows.iter().find(|(_, row)| row.available_at == TOMORROW).map(|(id, _)| *id) {
            self.edit_row(id);
        }
    }

    fn edit_row(&mut self, id: RowId) {
        let mut row = self.table.rows.remove(&id).expect("it is pending");
        if row.available_at > DATABASE_EPOCH + self.now {
            self.table.changes.push((id, row.key));
            // A watcher sees each note, where a lone outbox would poll for them.
            let watched = self.replicas.iter_mut().filter(|_| self.scenario.policy.can_rest);
            watched.for_each(|replica| replica.events.push(Event::Noted));
        }
        row.version = self.table.new_xid() as u32;
        match self.random.u8(..4) {
            0 => return self.promises.deleted(self.now, &row),
            // An update that leaves the message as it is.
            1 => drop(self.promises.touched.insert(row.serial)),
            kind => {
                self.promises.outdate(self.now, &row);
                self.serials += 1;
                row.content = self.serials;
                if kind == 2 {
                    row.available_at = if self.random.bool() { 0 } else { self.later(2 * SECOND) };
                }
                self.promises.contents.insert(row.content, row.clone());
            }
        }
        self.table.rows.insert(id, row);
    }

    pub(super) fn strike(&mut self) {
        let (scenario, index) = (self.scenario, self.random.usize(..self.replicas.len()));
        let (now, until) = (self.now, self.now + self.random.i64(0..6 * SECOND));
        let (replica, broker) = (&mut self.replicas[index], self.random.usize(..scenario.policy.brokers));
        match self.random.u8(..18) {
            0 | 1 if scenario.has_bad_routes => {
                let health =
                    *self.random.choice(&[Health::Well, Health::Full, Health::Silent, Health::Forbidden]).unwrap();
                let route = self.random.usize(..ROUTES);
                self.set_health(route, health);
            }
            2 if scenario.has_handovers && !replica.is_stopping && self.random.bool() => {
                replica.is_stopping = true;
                replica.events.push(Event::Stop);
            }
            2 if scenario.has_handovers && !replica.is_stopping => replica.rest_for_a_moment(now),
            3 if scenario.reuses_ids => self.reuse_ids(),
            4 if scenario.reuses_ids => self.fail_over(),
            5 if scenario.reuses_ids => self.standby = self.table.clone(),
            15 if scenario.reuses_ids => self.recreate_streams(),
            _ if !scenario.has_outages => {}
            6 => self.replace_replica(index),
            7 => {
                replica.wires[broker].hang_up(now, &Fate::ConnectionLost);
                replica.wires[broker].connects_at = if self.random.bool() { until } else { now };
            }
            8 => replica.paused_until = until,
            9 => replica.reads_fail_until = until,
            10 => replica.writes_fail_until = until,
            11 if !replica.wires[broker].channels.is_empty() && replica.wires[broker].blocked_until.is_none() => {
                replica.wires[broker].blocked_until = Some(until);
                replica.wires[broker].events.push(Event::Link(broker, LinkState::Blocked));
            }
            12 => self.drops_connections_until = until,
            13 => STREAM_ROUTES.into_iter().for_each(|route| self.change_leader(route)),
            16 | 17 => self
                .streams
                .links
                .iter_mut()
                .filter(|link| link.replica == Some(index))
                .for_each(|link| link.stalled_until = until),
            14 if scenario.has_streams => self.crash_postgres(),
            _ => {}
        }
    }

    /// For good: on all replicas, or on all but one, which must then take over.
    pub(super) fn lose_partner(&mut self) {
        let spared = self.random.usize(..=self.replicas.len());
        self.lacks_partner = spared == self.replicas.len();
        let may_block = self.lacks_partner && !self.scenario.has_handovers && self.replicas.len() == 1;
        for (_, replica) in self.replicas.iter_mut().enumerate().filter(|(index, _)| *index != spared) {
            let wire = &mut replica.wires[1];
            if may_block && !wire.channels.is_empty() && self.random.bool() {
                wire.blocked_until = Some(Micros::MAX);
                wire.events.push(Event::Link(1, LinkState::Blocked));
            } else {
                wire.hang_up(self.now, &Fate::ConnectionLost);
                wire.connects_at = Micros::MAX;
            }
        }
    }

    pub(super) fn regain_partner(&mut self) {
        self.lacks_partner = false;
        for wire in self.replicas.iter_mut().flat_map(|replica| replica.wires.get_mut(1)) {
            (wire.connects_at, wire.blocked_until) = (0, wire.blocked_until.and(Some(0)));
        }
    }

    /// Each row that is replayed counts as a new message.
    pub(super) fn start_replay(&mut self) {
        let replay = self.now;
        // A mark makes a new version of its row.
        let version = self.table.new_xid() as u32;
        for (&id, row) in self.table.rows.iter().rev().filter(|(_, row)| row.is_published).take(40) {
            self.serials += 1;
            let (serial, content) = (self.serials, self.serials);
            let again = Stored { serial, content, version, replay: Some(replay), available_at: 0, ..row.clone() };
            self.promises.contents.insert(content, again.clone());
            self.table.replay_rows.insert((replay, id), again);
        }
        self.table.orders.replays.push(replay);
    }

    pub(super) fn pause_or_resume(&mut self) {
        let pauses = &mut self.table.orders.pauses;
        if pauses.pop().is_none() {
            let exchange = self.random.choice([None, Some("0"), Some("1")]).unwrap().map(str::to_owned);
            pauses.push(Pause { number: self.now, exchange, ..Pause::default() });
        }
        let told = self.replicas.iter_mut().filter(|_| self.random.bool());
        told.for_each(|replica| replica.events.push(Event::Changed));
    }

    pub(super) fn set_health(&mut self, route: usize, health: Health) {
        // Route 0 is forbidden with its whole exchange, and the others by their routing keys.
        if self.routes[route].health != health {
            self.routes[route] = super::Route { health, since: self.now, refusals: 0 };
            if health != Health::Silent {
                self.change_leader(route);
            }
        }
    }

    fn crash_postgres(&mut self) {
        let table = &mut self.table;
        (table.server, table.open, table.roster) = (table.server + 1, Vec::new(), Vec::new());
        table.rows.extend(table.unflushed.drain(..));
    }

    /// By TRUNCATE ... RESTART IDENTITY, or by a DELETE and setval(), which changes no file.
    fn reuse_ids(&mut self) {
        if self.table.open.is_empty() {
            std::mem::take(&mut self.table.rows).values().for_each(|row| self.promises.deleted(self.now, row));
            // A sequence that catches up again between two reads leaves no sign.
            let may_go_unseen = self.scenario.has_outages || self.now < self.ids_reused_at + 20 * SECOND;
            let is_truncated = self.random.bool() || may_go_unseen;
            (self.table.last_id, self.ids_reused_at) = (0, self.now);
            self.table.unflushed.clear();
            self.table.files += i64::from(is_truncated);
        }
    }

    /// The standby lacks the latest rows and marks, and gives their ids and versions out again.
    fn fail_over(&mut self) {
        let mut promoted = self.standby.clone();
        // A snapshot of the files comes back with the history that it had.
        promoted.history = if self.random.bool() { promoted.history } else { self.table.server as u32 };
        promoted.server = self.table.server + 1;
        (promoted.open, promoted.roster, promoted.changes) = Default::default();
        self.old_primary = std::mem::replace(&mut self.table, promoted);
        self.promises.failed_over(&self.table);
        self.promises.split_until = self.now + self.random.i64(0..2 * SECOND);
    }

    fn later(&mut self, at_most: i64) -> i64 {
        DATABASE_EPOCH + self.now + self.random.i64(MILLISECOND..at_most)
    }
}
