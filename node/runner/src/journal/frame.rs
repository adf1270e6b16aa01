//! The frames of a journal, and their bytes.

use std::io::{self, BufReader, Read};

use intertie_protocol::{Ending, Part, Span, Time, codec};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The bytes before a frame's body: its kind, the body's length, and a checksum.
pub(crate) const HEADER: usize = 9;
pub(crate) const LONGEST_BODY: usize = 64 << 10;
/// The files of a member. The frames that carry them have the kinds 1 to 3, in this order.
pub(super) const PARTS: [Part; 3] = [Part::Stdout, Part::Stderr, Part::Outputs];
/// The kind of the frames that carry an [`Event`].
pub(crate) const EVENT: u8 = 4;

/// What the wrapper records besides files. The *current* member is the first one that has not ended.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    /// The members below this number may start.
    Claimed(u32),
    /// The current member has started.
    Started(Time),
    /// The current member has ended.
    Ended {
        ending: Ending,
        at: Time,
        cpu_time: Span,
        peak_memory: u64,
        /// Whether the archive of outputs is whole. Half an archive is of no use to anyone.
        is_packed: bool,
        note: String,
    },
    /// No member from this one on has started, or ever will.
    HandedBack { from: u32, at: Time, note: String },
}

pub(super) enum Frame<'a> {
    /// Further bytes of one of the current member's files, which is given by its place in [`PARTS`].
    Bytes(usize, &'a [u8]),
    Event(Event),
}

/// Why a journal has no further frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// The file ends, perhaps within a frame or in zeros, as it may after a crash.
    End,
    Malformed,
}

pub(crate) fn encode(kind: u8, body: &[u8]) -> Vec<u8> {
    [&header(kind, body)[..], body].concat()
}

fn header(kind: u8, body: &[u8]) -> [u8; HEADER] {
    let mut header = [kind; HEADER];
    header[1..5].copy_from_slice(&(body.len() as u32).to_le_bytes());
    let checksum = Sha256::new().chain_update(&header[..5]).chain_update(body).finalize();
    header[5..].copy_from_slice(&checksum[..4]);
    header
}

/// Reads frames, and holds one at a time.
pub(super) struct Frames<R> {
    journal: BufReader<R>,
    bytes: Vec<u8>,
}

impl<R: Read> Frames<R> {
    pub(super) fn new(journal: R) -> Self {
        Self { journal: BufReader::with_capacity(LONGEST_BODY, journal), bytes: Vec::new() }
    }

    pub(super) fn next(&mut self) -> io::Result<Result<Frame<'_>, Stop>> {
        self.bytes.clear();
        self.read(HEADER)?;
        if self.bytes.iter().all(|byte| *byte == 0) {
            return Ok(Err(if self.is_rest_zeros()? { Stop::End } else { Stop::Malformed }));
        }
        let (kind, length) = match self.bytes[..] {
            [kind @ 1..=EVENT, a, b, c, d, _, _, _, _] => (kind, u32::from_le_bytes([a, b, c, d]) as usize),
            [1..=EVENT, ..] => return Ok(Err(Stop::End)),
            _ => return Ok(Err(Stop::Malformed)),
        };
        if !(1..=LONGEST_BODY).contains(&length) {
            return Ok(Err(Stop::Malformed));
        }
        self.read(length)?;
        let (found, body) = self.bytes.split_at(HEADER);
        Ok(match kind {
            _ if body.len() < length => Err(Stop::End),
            _ if found != header(kind, body) => Err(Stop::Malformed),
            EVENT => codec::decode(body).map(Frame::Event).map_err(|_| Stop::Malformed),
            _ => Ok(Frame::Bytes(usize::from(kind) - 1, body)),
        })
    }

    /// Reads this many further bytes, or fewer if the journal ends.
    fn read(&mut self, count: usize) -> io::Result<usize> {
        self.journal.by_ref().take(count as u64).read_to_end(&mut self.bytes)
    }

    fn is_rest_zeros(&mut self) -> io::Result<bool> {
        for byte in self.journal.by_ref().bytes() {
            if byte? != 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
