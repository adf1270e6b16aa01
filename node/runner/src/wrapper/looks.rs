//! Answers questions about a running job's working folder. The daemon may be on another machine, so it leaves each question as a
//! file in the job's folder. The wrapper passes it to the supervisor, which alone touches the job's files, and leaves the answer
//! as another file. Both files begin with a random *tag*, by which an answer is told from that to an earlier question.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use intertie_protocol::{Look, Seen, Sight, Time, codec};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::folder::Folder;
use super::layers::path_of;

/// The names of the two files.
pub const QUESTION: &str = "look";
pub const ANSWER: &str = "sight";
pub type Tag = [u8; 16];

/// The most bytes in a question or an answer with its tag.
pub const LARGEST: usize = size_of::<Tag>() + Sight::LARGEST;
/// A name has at most 255 bytes, and each of those may take three as text.
const ENTRIES_AT_ONCE: usize = 150;
/// One question is often followed by more, so for so long the wrapper looks for them more often.
const ALERT_FOR: Duration = Duration::from_secs(2);
const ALERT_EVERY: Duration = Duration::from_millis(5);
const USUALLY_EVERY: Duration = Duration::from_millis(500);

fn receive(socket: &OwnedFd) -> Option<Vec<u8>> {
    let mut probe = [0];
    let (_, length) =
        net::recv(socket, &mut probe, RecvFlags::DONTWAIT | RecvFlags::PEEK | RecvFlags::TRUNC).ok()?;
    let mut message = vec![0; length.min(LARGEST)];
    net::recv(socket, &mut message[..], RecvFlags::DONTWAIT).ok().filter(|_| length > 0).map(|_| message)
}

fn send(socket: &OwnedFd, message: &[u8]) {
    let _ = net::send(socket, message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

/// The wrapper's side.
pub(super) struct Porter {
    socket: OwnedFd,
    last: Vec<u8>,
    alert_until: Instant,
    pub(super) due: Instant,
}

/// The supervisor's side.
pub(super) struct Looker(OwnedFd);

pub(super) fn pair() -> io::Result<(Porter, Looker)> {
    let (socket, other) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let (alert_until, due) = (Instant::now(), Instant::now() + USUALLY_EVERY);
    Ok((Porter { socket, last: vec![], alert_until, due }, Looker(other)))
}

impl Porter {
    /// A question or an answer that fails to get through is only asked again.
    pub(super) fn serve(&mut self, folder: &Folder) {
        if Instant::now() < self.due {
            return;
        }
        if let Some(answer) = receive(&self.socket) {
            let _ = folder.leave(ANSWER, &answer);
        }
        let mut question = Vec::new();
        let read = File::open(folder.beside(QUESTION))
            .and_then(|file| file.take(LARGEST as u64).read_to_end(&mut question));
        if read.is_ok_and(|length| length > 0) && question != self.last {
            send(&self.socket, &question);
            (self.last, self.alert_until) = (question, Instant::now() + ALERT_FOR);
        }
        self.due =
            Instant::now() + if Instant::now() < self.alert_until { ALERT_EVERY } else { USUALLY_EVERY };
    }
}

impl AsFd for Looker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Looker {
    /// Answers a question, if one has come.
    pub(super) fn serve(&self, work: &File) {
        if let Some((tag, look)) =
            receive(&self.0).and_then(|question| codec::decode::<(Tag, Look)>(&question).ok())
        {
            let sight = see(work, &look).unwrap_or_else(|error| match Errno::from_io_error(&error) {
                Some(Errno::XDEV) => Sight::Refused("it leads out of the job's working folder".into()),
                _ => Sight::Refused(error.to_string()),
            });
            send(&self.0, &codec::encode(&(tag, sight)));
        }
    }
}

fn seen(name: &Path, about: &Metadata) -> Seen {
    let modified = Time(u64::try_from(about.mtime()).unwrap_or(0).saturating_mul(1000));
    Seen { name: name.display().to_string(), mode: about.mode(), size: about.len(), modified }
}

fn see(work: &File, Look { path, is_listing, offset }: &Look) -> io::Result<Sight> {
    let (path, within) = (Path::new(".").join(path), ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS);
    let found = File::from(openat2(work, &path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), within)?);
    let about = found.metadata()?;
    // Opening a pipe or a device would disturb the job.
    let open = || File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&found)));
    Ok(match is_listing {
        true if about.is_dir() => {
            let mut rest =
                fs::read_dir(path_of(&found))?.skip(usize::try_from(*offset).unwrap_or(usize::MAX)).flatten();
            // An entry that has gone meanwhile keeps its place, so that the next question skips as many.
            let gone =
                |name: &Path| Seen { name: name.display().to_string(), mode: 0, size: 0, modified: Time(0) };
            let entries = rest.by_ref().take(ENTRIES_AT_ONCE).map(|entry| {
                let name = entry.file_name();
                entry.metadata().map_or_else(|_| gone(name.as_ref()), |about| seen(name.as_ref(), &about))
            });
            Sight::Entries { entries: entries.collect(), has_more: rest.next().is_some() }
        }
        true => Sight::Entries {
            entries: vec![seen(path.file_name().unwrap_or_default().as_ref(), &about)],
            has_more: false,
        },
        false if about.is_file() => {
            let mut bytes = vec![0; Sight::LARGEST - 64];
            let count = open()?.read_at(&mut bytes, *offset)?;
            bytes.truncate(count);
            Sight::Bytes { bytes, size: about.len() }
        }
        false => Sight::Refused("it is not a regular file".into()),
    })
}
