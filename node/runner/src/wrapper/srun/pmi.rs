//! The process management interface (PMI), through which the ranks of an MPI program find each other.
//!
//! Each task inherits one end of a socket pair. Over it the task stores keys, waits at a fence until all ranks have
//! stored theirs, and then reads those of the others. All tasks are on one machine, so one table serves them all.

mod requests;
mod wire;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use self::wire::{Message, Version};

pub(super) struct Server {
    /// The name of the step, which is also that of its table of keys.
    name: String,
    ranks: Vec<Rank>,
    entries: BTreeMap<(requests::Table, Vec<u8>), Vec<u8>>,
    stored_bytes: usize,
    failure: Option<Failure>,
}

/// Why the step cannot go on.
pub(super) struct Failure {
    pub(super) why: String,
    pub(super) status: u8,
}

#[derive(Default)]
struct Rank {
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    /// The version of PMI that the rank speaks. It is set from the rank's `init` to its `finalize`.
    version: Option<Version>,
    /// A request that only other ranks can bring an answer to.
    waiting: Option<(Wait, Message)>,
    /// The exit status of the rank's task, once that has ended.
    ended: Option<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Fence,
    Ring,
    NodeAttribute,
}

impl Server {
    pub(super) fn new(name: String) -> Self {
        Self { name, ranks: Vec::new(), entries: BTreeMap::new(), stored_bytes: 0, failure: None }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Adds the next rank, and returns the socket for its task.
    pub(super) fn connect(&mut self) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        self.ranks.push(Rank { socket: Some(ours), ..Rank::default() });
        Ok(theirs.into())
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ranks.iter().filter_map(|rank| rank.socket.as_ref()).map(AsFd::as_fd)
    }

    /// Answers what has been asked, without blocking.
    pub(super) fn serve(&mut self) -> Option<Failure> {
        for rank in 0..self.ranks.len() {
            self.receive(rank);
        }
        self.answer_waiting();
        self.failure.take().or_else(|| self.deadlock())
    }

    /// Notes that a task has ended, and returns whether it left in the middle of its MPI program.
    pub(super) fn task_ended(&mut self, rank: usize, status: u8) -> bool {
        self.receive(rank);
        self.ranks[rank].ended = Some(status);
        self.ranks[rank].version.is_some()
    }

    fn receive(&mut self, rank: usize) {
        let (own, mut buffer) = (&mut self.ranks[rank], [0; 4096]);
        let Some(mut socket) = own.socket.as_ref() else { return };
        match socket.read(&mut buffer) {
            Ok(length @ 1..) => own.unread.extend(&buffer[..length]),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Ok(0) | Err(_) => own.socket = None,
        }
        loop {
            let own = &mut self.ranks[rank];
            let handled = match Message::take(&mut own.unread, own.version.unwrap_or(Version::One)) {
                Ok(Some(request)) => self.handle(rank, request),
                Ok(None) => return,
                Err(why) => Err(why),
            };
            if let Err(why) = handled {
                return self.disconnect(rank, &why);
            }
        }
    }

    fn reply(&mut self, rank: usize, request: &Message, command: &str, fields: &[(&str, &[u8])]) {
        let Some(mut socket) = self.ranks[rank].socket.as_ref() else { return };
        // A client reads each answer before it asks again, so only a broken one lets the socket fill up.
        if socket
            .write_all(&request.answer(command, fields))
            .is_err_and(|e| e.kind() == ErrorKind::WouldBlock)
        {
            self.disconnect(rank, "does not read its PMI answers");
        }
    }

    fn disconnect(&mut self, rank: usize, why: &str) {
        self.ranks[rank].socket = None;
        self.ranks[rank].unread.clear();
        self.failure.get_or_insert(Failure { why: format!("task {rank} {why}"), status: 1 });
    }

    /// Finds out whether ranks are waiting for something that can no longer happen.
    fn deadlock(&self) -> Option<Failure> {
        let mut waits = self.ranks.iter().filter(|rank| rank.ended.is_none()).map(|rank| &rank.waiting);
        let needs_all = waits.clone().flatten().any(|(wait, _)| *wait != Wait::NodeAttribute);
        let all_wait = waits.clone().next().is_some() && waits.all(Option::is_some);
        let absent =
            |(index, rank): (usize, &Rank)| Some((index, rank.ended.filter(|_| rank.waiting.is_none())?));
        match self.ranks.iter().enumerate().find_map(absent) {
            Some((rank, status)) if needs_all || all_wait => Some(Failure {
                why: format!("task {rank} ended with status {status}, and other ranks are waiting for it"),
                status: status.max(1),
            }),
            _ if all_wait => Some(Failure { why: "all ranks are waiting for each other".into(), status: 1 }),
            _ => None,
        }
    }
}
