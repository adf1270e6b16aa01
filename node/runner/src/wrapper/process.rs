//! Detaching, forking and waiting, for the single-threaded wrapper and supervisor.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::Duration;
use std::{io, mem};

use intertie_protocol::Span;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{self, Pid};

pub(super) const USUAL_UMASK: Mode = Mode::from_raw_mode(0o022);

/// Leaves the daemon's session, and then does what [`shed`] does.
pub(crate) fn detach() -> io::Result<()> {
    process::setsid()?;
    shed()
}

/// Sheds all that this process has inherited, except the standard descriptors.
pub(super) fn shed() -> io::Result<()> {
    process::umask(USUAL_UMASK);
    // SAFETY: this runs before anything owns a descriptor or relies on a signal handler. A zeroed signal set is empty.
    unsafe {
        close_all_but(&[])?;
        for signal in (1..=libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE) {
            libc::signal(signal, libc::SIG_DFL);
        }
        checked(libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), std::ptr::null_mut()))?;
    }
    Ok(())
}

/// Closes the pipes from and to the daemon, by making them what stderr is: `/dev/null`.
pub(crate) fn hang_up() -> io::Result<()> {
    for pipe in [libc::STDIN_FILENO, libc::STDOUT_FILENO] {
        // SAFETY: both descriptors stay open, as the standard library expects.
        checked(unsafe { libc::dup2(libc::STDERR_FILENO, pipe) })?;
    }
    Ok(())
}

/// Makes a socket this process's standard input and output.
pub(super) fn talk_over(socket: OwnedFd) -> io::Result<()> {
    for stream in [libc::STDIN_FILENO, libc::STDOUT_FILENO] {
        // SAFETY: the descriptor stays open, as the standard library expects.
        checked(unsafe { libc::dup2(socket.as_raw_fd(), stream) })?;
    }
    Ok(())
}

/// Has the kernel reap each child as it ends.
pub(super) fn leave_children_to_the_kernel() {
    // SAFETY: this sets no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Forks, and returns in both processes. The parent is given the child's id.
pub(super) fn split() -> io::Result<Option<Pid>> {
    // SAFETY: there is one thread, so no lock is copied while held.
    Ok(Pid::from_raw(checked(unsafe { libc::fork() })? as i32))
}

/// Changes what `ps` shows of this process. The words must take as many bytes as those that it was started with.
pub(super) fn rewrite_command_line(words: &[&str]) -> io::Result<()> {
    unsafe extern "C" {
        static program_invocation_name: *mut u8;
    }
    let line = words.join("\0") + "\0";
    if std::env::args_os().map(|word| word.len() + 1).sum::<usize>() != line.len() {
        return Err(io::Error::other("the launcher was started with the wrong arguments"));
    }
    // SAFETY: that points to the first argument, and the kernel has laid the others behind it in writable memory.
    unsafe { program_invocation_name.copy_from_nonoverlapping(line.as_ptr(), line.len()) };
    Ok(())
}

/// Runs `body` in a child with its own session and these new `namespaces`. The child has only the
/// standard descriptors and those in `keep`, and `body` must use no other that it finds in memory.
pub(super) fn fork(namespaces: libc::c_int, keep: &[RawFd], body: impl FnOnce()) -> io::Result<Pid> {
    let flags = libc::c_long::from(namespaces | libc::SIGCHLD);
    // SAFETY: without a stack, `clone` is `fork`. There is one thread, so no lock is copied while held.
    let child = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    if let Some(child) = Pid::from_raw(child as i32) {
        return Ok(child);
    }
    // SAFETY: the child never returns, so the owners of what is closed here are never dropped.
    let alone = unsafe { close_all_but(keep) }.is_ok() && process::setsid().is_ok();
    let failed = !alone || catch_unwind(AssertUnwindSafe(body)).is_err();
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(failed.into()) }
}

/// Sleeps until one of `descriptors` can be read, a signal arrives or `timeout` has passed.
pub(super) fn wait_for<'a>(
    descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Option<Duration>,
) -> io::Result<()> {
    let readable = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
    let mut descriptors: Vec<_> = descriptors.into_iter().map(readable).collect();
    match poll(&mut descriptors, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Sends a signal by its number, which may be that of a real-time one.
pub(super) fn send_signal(process: Pid, signal: u8) {
    // SAFETY: `kill` has no precondition.
    unsafe { libc::kill(process.as_raw_pid(), signal.into()) };
}

/// Reaps a child that has ended, if one has. It fails if this process has no child at all.
pub(super) fn reap() -> io::Result<Option<Reaped>> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, and the pointers are valid for the call.
    let (child, usage) = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage), usage)
    };
    let (status, largest_process) = (ExitStatus::from_raw(status), usage.ru_maxrss as u64 * 1024);
    Ok(Pid::from_raw(checked(child)? as i32).map(|pid| Reaped { pid, status, largest_process }))
}

pub(super) struct Reaped {
    pub(super) pid: Pid,
    pub(super) status: ExitStatus,
    /// The resident bytes of the largest among the child and the descendants that it has reaped.
    pub(super) largest_process: u64,
}

/// The CPU time of all reaped descendants, and the resident bytes of the largest.
pub(super) fn children_usage() -> (Span, u64) {
    // SAFETY: `rusage` is plain integers, and the pointer is valid for the call.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let span = |time: libc::timeval| Span::seconds(time.tv_sec as u64) + Span(time.tv_usec as u64 / 1000);
    (span(usage.ru_utime) + span(usage.ru_stime), usage.ru_maxrss as u64 * 1024)
}

/// Turns the result of a raw system call into an error.
pub(super) fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// # Safety
/// Whatever owns a descriptor above stderr that is not in `keep` must never use or drop it again.
unsafe fn close_all_but(keep: &[RawFd]) -> io::Result<()> {
    let (mut keep, mut first) = (keep.to_vec(), libc::STDERR_FILENO + 1);
    keep.sort_unstable();
    for kept in keep.into_iter().chain([RawFd::MAX]) {
        if first < kept {
            // SAFETY: the caller has promised that nothing uses these descriptors again.
            checked(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}
