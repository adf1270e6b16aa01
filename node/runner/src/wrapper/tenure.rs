//! The supervisor's hold on its children. It lasts through all the commands of a bundle, and tells their usage apart.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;

use intertie_protocol::{Span, Time};
use rustix::process::{Pid, getpid, set_child_subreaper};

use super::process;
use crate::order::Order;

pub(super) struct Tenure {
    /// The latest start of the first command. It is taken away when that one starts.
    pub(super) start_by: Option<Time>,
    /// This socket becomes readable when a child ends.
    alarm: UnixStream,
    /// The CPU time and the largest process of all earlier commands.
    earlier: (Span, u64),
    /// The largest process that has been reaped for the present command.
    largest: u64,
}

impl Tenure {
    /// Makes this process the parent of every orphan beneath it.
    pub(super) fn begin(order: &Order) -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        let (alarm, on_signal) = UnixStream::pair()?;
        alarm.set_nonblocking(true)?;
        signal_hook::low_level::pipe::register(libc::SIGCHLD, on_signal)?;
        Ok(Self { start_by: Some(order.start_by), alarm, earlier: (Span::ZERO, 0), largest: 0 })
    }

    pub(super) fn clear_alarm(&mut self) {
        let _ = self.alarm.read(&mut [0; 256]);
    }

    /// Reaps a child that has ended, if one has. It fails if no child is left.
    pub(super) fn reap(&mut self) -> io::Result<Option<(Pid, ExitStatus)>> {
        let Some(child) = process::reap()? else { return Ok(None) };
        self.largest = self.largest.max(child.largest_process);
        Ok(Some((child.pid, child.status)))
    }

    /// Returns the CPU time and the largest process of the command that has just ended, whose processes are all reaped.
    pub(super) fn take_usage(&mut self) -> (Span, u64) {
        let (cpu_time, largest) = process::children_usage();
        let (earlier_time, earlier_largest) = std::mem::replace(&mut self.earlier, (cpu_time, largest));
        // The kernel's figure also covers processes that were killed at the end, but it never falls again.
        let reaped = std::mem::take(&mut self.largest);
        (cpu_time - earlier_time, if largest > earlier_largest { largest } else { reaped })
    }
}

impl AsFd for Tenure {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}
