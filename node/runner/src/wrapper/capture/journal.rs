//! Writes a bundle's journal into the file that holds the stdout of any other job. Whatever comes through the pipes is put
//! inside frames, so no member can write a frame of its own.

use std::io::{self, Seek, SeekFrom};

use intertie_protocol::codec;

use super::{Capture, Stored};
use crate::journal::frame::{self, EVENT, Event, HEADER, LONGEST_BODY};

/// The bytes that are kept back from a member for the events around it, which have up to three notes.
const FOR_EVENTS: u64 = 4 << 10;

/// Gathers a member's bytes into frames. A frame for each small write would use up the output limit on headers.
#[derive(Default)]
pub(super) struct Framer {
    pending: [Vec<u8>; 3],
    /// Whether half a frame is in the file, so that nothing after it could be read.
    is_torn: bool,
}

impl Framer {
    /// Takes bytes of the stream with this index, and writes the frames that they fill.
    pub(super) fn push(&mut self, journal: &mut Stored, index: usize, bytes: &[u8]) -> io::Result<()> {
        self.pending[index].extend_from_slice(bytes);
        while self.pending[index].len() >= LONGEST_BODY {
            self.write_pending(journal, index)?;
        }
        Ok(())
    }

    fn write_pending(&mut self, journal: &mut Stored, index: usize) -> io::Result<()> {
        let pending = &mut self.pending[index];
        let frame = frame::encode(index as u8 + 1, &pending[..pending.len().min(LONGEST_BODY)]);
        pending.drain(..frame.len() - HEADER);
        // The bytes after a gap are dropped, so that the member's file is at least a true beginning.
        self.write(journal, &frame).inspect_err(|_| self.pending[index].clear())
    }

    /// Appends a whole frame, or else leaves the journal as it was if it can.
    fn write(&mut self, journal: &mut Stored, frame: &[u8]) -> io::Result<()> {
        if self.is_torn {
            return Err(io::Error::other("an earlier write has failed"));
        }
        let before = (journal.hasher.clone(), journal.size);
        journal.store(frame).inspect_err(|_| {
            (journal.hasher, journal.size) = before;
            let cut = journal.file.set_len(journal.size);
            self.is_torn = cut.and_then(|()| journal.file.seek(SeekFrom::Start(journal.size))).is_err();
        })
    }
}

impl Capture {
    pub(crate) fn journal_size(&self) -> u64 {
        self.files[0].size
    }

    /// Gives the next member what is left of the bundle's output limit, less what its frames will need.
    pub(crate) fn begin_member(&mut self, limit: u64) {
        let for_headers = (limit / LONGEST_BODY as u64) * HEADER as u64;
        self.room = limit.saturating_sub(self.journal_size() + FOR_EVENTS + for_headers);
        self.ration.is_packing = false;
    }

    /// Writes what a member has printed so far, so that it can be followed and survives a crash.
    pub(crate) fn flush_early(&mut self) {
        let waiting = self.framer.iter().flat_map(|framer| &framer.pending).filter(|bytes| !bytes.is_empty());
        if let Some(room) = self.room.checked_sub((waiting.count() * HEADER) as u64) {
            self.room = room;
            self.flush();
        }
    }

    /// Writes the bytes that have not yet filled a frame.
    pub(crate) fn flush(&mut self) {
        let Some(framer) = &mut self.framer else { return };
        for index in 0..framer.pending.len() {
            if !framer.pending[index].is_empty()
                && let Err(error) = framer.write_pending(&mut self.files[0], index)
            {
                (self.failure, self.overflowed) = (Some(error), true);
            }
        }
    }

    pub(crate) fn record(&mut self, event: &Event) -> io::Result<()> {
        let framer = self.framer.as_mut().ok_or(io::ErrorKind::Unsupported)?;
        framer.write(&mut self.files[0], &frame::encode(EVENT, &codec::encode(event)))
    }

    /// Records an event and makes the journal durable, unless it is a stream that a batch system sends home.
    pub(crate) fn record_durably(&mut self, event: &Event) -> io::Result<()> {
        self.record(event)?;
        let journal = &self.files[0].file;
        if journal.metadata()?.is_file() { journal.sync_data() } else { Ok(()) }
    }

    /// Discards the journal, since a contract that has not started has no files.
    pub(crate) fn discard_journal(&mut self) {
        self.files[0].size = 0;
    }
}
