//! Takes a journal apart at the bundle's home. The host may have written anything, so the journal counts only as far as
//! its frames are whole and in order.

use std::fs::File;
use std::io::{self, Read, Write};

use intertie_host::clock::now;
use intertie_protocol::{Blob, Ending, Hash, Outcome, Part, Time};
use sha2::{Digest, Sha256};

use super::frame::{Event, Frame, Frames, PARTS, Stop};

/// Returns an outcome for each of the bundle's `members`, and writes their files into what `open` returns.
///
/// `open` is called once for each file that is not empty, and at most three files are open at a time. An archive of outputs
/// that turns out to be unfinished is cut back to nothing, and its member's outcome does not name it. The times and the usage
/// are the host's word.
///
/// A member is `NotStarted` if the host has handed it back. With `is_whole` the caller vouches that the wrapper is dead and
/// that this is all that it wrote, and then a member beyond the last claim is `NotStarted` too. Any other member without an
/// outcome is `Lost`.
pub fn split(
    journal: impl Read,
    members: usize,
    is_whole: bool,
    mut open: impl FnMut(usize, Part) -> io::Result<File>,
) -> io::Result<Vec<Outcome>> {
    let (mut frames, mut progress) = (Frames::new(journal), Progress::new(members));
    let (mut outcomes, mut current) = (Vec::new(), Current::default());
    let (mut latest, mut why_handed_back) = (None, String::new());
    let stop = loop {
        match frames.next()?.and_then(|frame| progress.admit(frame)) {
            Err(stop) => break stop,
            Ok(Frame::Bytes(index, bytes)) => {
                let extract = match &mut current.files[index] {
                    Some(extract) => extract,
                    none => none.insert(Extract::new(open(outcomes.len(), PARTS[index])?)),
                };
                extract.append(bytes)?;
            }
            Ok(Frame::Event(Event::Claimed(_))) => {}
            Ok(Frame::Event(Event::Started(at))) => (current.started, latest) = (Some(at), Some(at)),
            Ok(Frame::Event(Event::Ended { ending, at, cpu_time, peak_memory, is_packed, note })) => {
                let outcome = Outcome { cpu_time, peak_memory, ..Outcome::bare(ending, at, &note) };
                outcomes.push(std::mem::take(&mut current).complete(outcome, is_packed)?);
                latest = Some(at);
            }
            Ok(Frame::Event(Event::HandedBack { at, note, .. })) => {
                (latest, why_handed_back) = (Some(at), note)
            }
        }
    };
    let at = latest.unwrap_or_else(now);
    let lost = Outcome::bare(Ending::Lost, at, "its bundle ended without an outcome for it");
    if progress.is_under_way {
        outcomes.push(current.complete(lost.clone(), false)?);
    }
    let unclaimed = if is_whole && stop == Stop::End { progress.claimed } else { members };
    let returned = progress.handed_back.unwrap_or(members);
    outcomes.extend((outcomes.len()..members).map(|member| match member {
        _ if member >= returned => Outcome::bare(Ending::NotStarted, at, &why_handed_back),
        _ if member >= unclaimed => {
            Outcome::bare(Ending::NotStarted, at, "its bundle was lost before its turn")
        }
        _ => lost.clone(),
    }));
    Ok(outcomes)
}

/// Returns the number of the first member that the host has handed back, if the journal says so yet. Neither that member
/// nor any after it has started, or ever will. [`split`] gives them all as `NotStarted`, however the journal goes on.
pub fn handed_back(journal: impl Read, members: usize) -> io::Result<Option<usize>> {
    let (mut frames, mut progress) = (Frames::new(journal), Progress::new(members));
    while progress.handed_back.is_none() && frames.next()?.and_then(|frame| progress.admit(frame)).is_ok() {}
    Ok(progress.handed_back)
}

/// How far the bundle has come, which decides what frames may follow.
struct Progress {
    members: usize,
    claimed: usize,
    ended: usize,
    /// Whether the current member has had a frame.
    is_under_way: bool,
    handed_back: Option<usize>,
}

impl Progress {
    fn new(members: usize) -> Self {
        Self { members, claimed: 0, ended: 0, is_under_way: false, handed_back: None }
    }

    /// Takes note of the frame and returns it, unless it is out of order.
    fn admit<'a>(&mut self, frame: Frame<'a>) -> Result<Frame<'a>, Stop> {
        let kept = self.handed_back.unwrap_or(self.members);
        let may_run = self.ended < self.claimed.min(kept);
        let begun = self.ended + usize::from(self.is_under_way);
        match &frame {
            Frame::Bytes(..) | Frame::Event(Event::Started(_)) if may_run => self.is_under_way = true,
            Frame::Event(Event::Ended { ending, .. })
                if may_run && !matches!(ending, Ending::NotStarted | Ending::Elapsed | Ending::Amended) =>
            {
                (self.ended, self.is_under_way) = (self.ended + 1, false);
            }
            Frame::Event(Event::Claimed(below)) if (self.claimed..=kept).contains(&(*below as usize)) => {
                self.claimed = *below as usize;
            }
            Frame::Event(Event::HandedBack { from, .. }) if (begun..=kept).contains(&(*from as usize)) => {
                self.handed_back = Some(*from as usize);
            }
            _ => return Err(Stop::Malformed),
        }
        Ok(frame)
    }
}

/// What has been read of the current member.
#[derive(Default)]
struct Current {
    started: Option<Time>,
    files: [Option<Extract>; 3],
}

impl Current {
    /// Adds the member's start and its files to its outcome.
    fn complete(mut self, outcome: Outcome, is_packed: bool) -> io::Result<Outcome> {
        let [_, _, archive] = &mut self.files;
        if let Some(unfinished) = archive.take_if(|_| !is_packed) {
            unfinished.file.set_len(0)?;
        }
        let [stdout, stderr, outputs] = self.files.map(|file| file.map(Extract::blob));
        let ended = outcome.ended.max(self.started.unwrap_or_default());
        Ok(Outcome { started: self.started, ended, stdout, stderr, outputs, ..outcome })
    }
}

/// One file that is being written.
struct Extract {
    file: File,
    hasher: Sha256,
    size: u64,
}

impl Extract {
    fn new(file: File) -> Self {
        Self { file, hasher: Sha256::new(), size: 0 }
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        self.file.write_all(bytes)
    }

    fn blob(self) -> Blob {
        Blob { hash: Hash(self.hasher.finalize().into()), size: self.size }
    }
}
