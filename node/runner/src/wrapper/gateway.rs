//! The outbound network of a sandboxed job. The job's packets end in its wrapper, which makes connections of its own to the
//! addresses that are open, and passes the bytes on. So no packet of the job's reaches the host's network, and nothing can
//! connect to the job.

mod addresses;
mod tcp;
mod udp;

use std::fs::File;
use std::io::{self, IoSliceMut, PipeReader, PipeWriter, Read};
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use intertie_protocol::Outcome;
use ipnet::Ipv4Net;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use smoltcp::wire::{IpProtocol, Ipv4Packet};

use self::addresses::Addresses;

/// The job's own address, and that of its resolver. Both are from a range that is set aside for such use within one machine.
pub(super) const JOB: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
const RESOLVER: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub(super) const LARGEST_PACKET: usize = 65_535;
/// How long what a job has sent may take to be passed on, once the job is over.
const LINGERS: Duration = Duration::from_secs(30);

pub(super) fn resolv_conf() -> String {
    format!("nameserver {RESOLVER}\n")
}

/// The thread that serves a job.
pub(super) struct Gateway {
    running: PipeWriter,
    thread: JoinHandle<bool>,
}

impl Gateway {
    /// The sandbox sends its end of the network over `sandbox`. No process may be forked after this.
    pub(super) fn start(sandbox: OwnedFd, closed: Vec<Ipv4Net>) -> io::Result<Self> {
        let (is_over, running) = io::pipe()?;
        // Without the device the sandbox has failed, and says so itself.
        let serve = move || {
            receive_device(&sandbox).is_none_or(|device| serve(&device, &Addresses::new(closed), &is_over))
        };
        Ok(Self { running, thread: std::thread::Builder::new().spawn(serve)? })
    }

    /// Waits until all that the job has sent is passed on. If that takes too long, the outcome says so.
    pub(super) fn finish(self, outcome: Outcome) -> Outcome {
        const CUT: &str = "a connection was reset, since the other machine had not taken all that the job had sent 30 s after its end";
        drop(self.running);
        if self.thread.join().unwrap_or(false) {
            return outcome;
        }
        let note = if outcome.note.is_empty() { CUT.into() } else { format!("{CUT}; {}", outcome.note) };
        Outcome { note: Outcome::bare(outcome.ending, outcome.ended, &note).note, ..outcome }
    }
}

fn receive_device(sandbox: &OwnedFd) -> Option<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        recvmsg(sandbox, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)
    })
    .ok()?;
    let RecvAncillaryMessage::ScmRights(mut devices) = rights.drain().next()? else { return None };
    devices.next().map(File::from)
}

/// Says whether all that the job has sent was passed on.
fn serve(mut device: &File, addresses: &Addresses, is_over: &PipeReader) -> bool {
    if rustix::io::ioctl_fionbio(device, true).is_err() {
        return false;
    }
    let (mut streams, mut flows) = (tcp::Streams::new(device), udp::Flows::default());
    let (mut buffer, mut over_since) = (vec![0; 1 << 16], None::<Instant>);
    loop {
        for _ in 0..64 {
            let Ok(length) = device.read(&mut buffer) else { break };
            let Ok(packet) = Ipv4Packet::new_checked(&buffer[..length]) else { continue };
            match packet.next_header() {
                _ if packet.version() != 4
                    || packet.src_addr() != JOB
                    || packet.more_frags()
                    || packet.frag_offset() > 0 => {}
                IpProtocol::Tcp => streams.take(&packet, addresses),
                IpProtocol::Udp => flows.take(&packet, addresses),
                _ => {}
            }
        }
        let pause = streams.pass_on();
        if over_since.is_some_and(|since| !streams.is_sending() || since.elapsed() > LINGERS) {
            return !streams.is_sending();
        }
        let mut awaited = vec![PollFd::new(is_over, PollFlags::IN); usize::from(over_since.is_none())];
        awaited.extend(flows.awaited());
        let flows_end = awaited.len();
        awaited.extend(streams.awaited().chain([PollFd::new(device, PollFlags::IN)]));
        poll(&mut awaited, Timespec::try_from(pause.unwrap_or(LINGERS).min(LINGERS / 10)).ok().as_ref()).ok();
        let mut ready = awaited[..flows_end].iter().map(|one| !one.revents().is_empty());
        if over_since.is_none() && ready.next() == Some(true) {
            over_since = Some(Instant::now());
        }
        flows.pass_on(ready, device, &mut buffer);
    }
}
