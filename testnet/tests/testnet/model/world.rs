//! All that lies around the state machines, and every way in which it can go on: clock, network, backend and user.

use std::collections::{BTreeMap, VecDeque};

use intertie_protocol::{Ending, Hash, Message, Outcome, Progress, Span, Time};

use super::invariants;
use super::sites::{Disk, FILE, Input, Sites, State};

pub(super) const START: Time = Time(1_893_456_000_000);
/// Past the wait for an answer to a proposal, past `permit_by`, and past the time when a job is surely over.
const STALLS: [Span; 3] = [Span::seconds(11), Span::minutes(2), Span::minutes(8)];
/// A fair run that reaches this is stuck.
const HORIZON: Time = Time(START.0 + Span::hours(3).0);

/// What will happen unless a fault prevents it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Due {
    Chore(usize, Hash, Chore),
    Message { from: usize, to: usize, number: usize },
    Transfer(usize, Input),
    Restart(usize),
    Exit(usize, Hash),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Chore {
    Launch { permit: Hash, start_by: Time },
    Withdraw,
    Stop,
    Purge,
}

impl Due {
    /// The order of the fair run, with the site where it happens. Messages on one link keep theirs.
    fn rank(self) -> (u8, usize, usize) {
        match self {
            Self::Chore(site, ..) => (0, site, 0),
            Self::Message { from, to, .. } => (1, to, from),
            Self::Transfer(site, _) => (2, site, 0),
            Self::Restart(site) => (3, site, 0),
            Self::Exit(site, _) => (4, site, 0),
        }
    }
}

/// The numbers are places in the list of what is due, except for sites that fail and strays that arrive.
#[derive(Clone, Copy, Debug)]
pub(super) enum Choice {
    Take(usize),
    /// Nothing is due, so time passes until something is.
    Wait,
    /// The message becomes a stray.
    Lose(usize),
    /// The message arrives, and a copy becomes a stray.
    Duplicate(usize),
    Arrive(usize),
    /// The site that takes it crashes before that step is synced.
    Tear(usize),
    /// What it has synced stays, and what it has not yet carried out is lost.
    Crash(usize),
    /// A crash that also kills the job.
    CutPower(usize),
    /// Timers fire, and nothing that is due happens.
    Stall(Span),
    Cancel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Exit {
    started: Option<Time>,
    ended: Time,
    end: End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    Finished,
    Stopped,
    Killed,
}

impl Exit {
    pub(super) fn outcome(self) -> Outcome {
        let ending = match self.end {
            _ if self.started.is_none() => Ending::NotStarted,
            End::Finished => Ending::Exited(0),
            End::Stopped => Ending::Cancelled,
            End::Killed => Ending::Lost,
        };
        Outcome {
            started: self.started,
            stdout: self.started.and(Some(FILE)),
            ..Outcome::bare(ending, self.ended, "")
        }
    }
}

/// A job's folder, which outlives the daemon. It has been claimed if it has a start or an exit.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Folder {
    started: Option<Time>,
    exit: Option<Exit>,
    /// Whether the present daemon waits for its end.
    is_followed: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct World {
    now: Time,
    states: Vec<State>,
    /// How often each has started.
    lives: Vec<u64>,
    due: Vec<Due>,
    /// Messages that can arrive at any later step. In the fair run they never do.
    strays: Vec<Due>,
    folders: BTreeMap<(usize, Hash), Folder>,
    pub(super) has_started: bool,
    pub(super) is_cancelled: bool,
}

impl World {
    /// The agreements are signed, and the job has just been submitted.
    pub(super) fn new(sites: &mut Sites) -> Self {
        let all = 0..sites.count();
        let mut world = Self {
            now: START,
            states: all.clone().map(|site| sites.stopped(site, Default::default())).collect(),
            lives: vec![0; sites.count()],
            due: vec![],
            strays: vec![],
            folders: BTreeMap::new(),
            has_started: false,
            is_cancelled: false,
        };
        all.clone().for_each(|site| world.restart(site, sites));
        for (one, other) in sites.agreements.clone() {
            world.feed(one, Input::Invite(other), sites);
            world.feed(other, Input::Join(world.states[one]), sites);
        }
        // A restart takes all that out of the histories, which are replayed many times.
        all.clone().for_each(|site| world.crash(site, sites));
        all.for_each(|site| world.restart(site, sites));
        world.due.clear();
        world.pass_time(START + Span::seconds(5), sites);
        world.feed(0, Input::Submit, sites);
        world
    }

    pub(super) fn disks<'a>(&self, sites: &'a Sites) -> Vec<&'a Disk> {
        self.states.iter().map(|state| &*sites[*state].disk).collect()
    }

    pub(super) fn is_over(&self, sites: &Sites) -> bool {
        self.due.is_empty() && self.states.iter().all(|state| sites[*state].is_idle)
    }

    pub(super) fn fair_choice(&self) -> Choice {
        if self.due.is_empty() { Choice::Wait } else { Choice::Take(0) }
    }

    pub(super) fn departures(&self, sites: &Sites) -> Vec<Choice> {
        let mut choices: Vec<_> = (1..self.due.len()).map(Choice::Take).collect();
        for (place, due) in self.due.iter().enumerate() {
            if let Due::Message { .. } = due {
                choices.extend([Choice::Lose(place), Choice::Duplicate(place), Choice::Tear(place)]);
            }
            if let Due::Exit(site, _) = due {
                choices.push(Choice::CutPower(*site));
            }
        }
        let has_link = |place: &usize| matches!(self.strays[*place], Due::Message { from, to, .. } if self.is_up(from, sites) && self.is_up(to, sites));
        choices.extend((0..self.strays.len()).filter(has_link).map(Choice::Arrive));
        choices.extend((0..sites.count()).filter(|site| self.is_up(*site, sites)).map(Choice::Crash));
        choices.extend(STALLS.into_iter().filter(|_| !self.due.is_empty()).map(Choice::Stall));
        choices.extend((!self.is_cancelled && self.is_up(0, sites)).then_some(Choice::Cancel));
        choices
    }

    pub(super) fn after(&self, choice: Choice, sites: &mut Sites) -> Self {
        let mut world = self.clone();
        match choice {
            Choice::Take(place) | Choice::Duplicate(place) => {
                world.due.remove(place);
                world.happen(self.due[place], sites);
                world.strays.extend(matches!(choice, Choice::Duplicate(_)).then_some(self.due[place]));
            }
            Choice::Wait => {
                while world.due.is_empty() && !world.is_over(sites) {
                    let wake = world.next_wake(sites).filter(|(at, _)| *at < HORIZON);
                    world.pass_time(wake.expect("something is stuck").0, sites);
                }
            }
            Choice::Lose(place) => world.strays.push(world.due.remove(place)),
            Choice::Arrive(place) => {
                world.strays.remove(place);
                world.happen(self.strays[place], sites);
            }
            Choice::Tear(place) => {
                let Due::Message { from, to, number } = self.due[place] else { unreachable!() };
                sites.step(to, (self.states[to], self.now, Input::Message(from, number)));
                world.crash(to, sites);
            }
            Choice::Crash(site) => world.crash(site, sites),
            Choice::CutPower(site) => {
                if self.is_up(site, sites) {
                    world.crash(site, sites);
                }
                for &(_, contract) in self.folders.keys().filter(|(host, _)| *host == site) {
                    world.end(site, contract, End::Killed, sites);
                }
            }
            Choice::Stall(span) => world.pass_time(self.now + span, sites),
            Choice::Cancel => {
                world.is_cancelled = true;
                world.feed(0, Input::Cancel, sites);
            }
        }
        world.due.sort_by_key(|due| due.rank());
        invariants::of_the_disks(&world.disks(sites));
        world
    }

    fn is_up(&self, site: usize, sites: &Sites) -> bool {
        sites.is_up(self.states[site])
    }

    fn happen(&mut self, due: Due, sites: &mut Sites) {
        match due {
            Due::Message { from, to, number } => self.feed(to, Input::Message(from, number), sites),
            Due::Transfer(site, input) => self.feed(site, input, sites),
            Due::Restart(site) => self.restart(site, sites),
            Due::Exit(site, contract) => self.end(site, contract, End::Finished, sites),
            Due::Chore(site, contract, chore) => self.do_chore(site, contract, chore, sites),
        }
    }

    fn feed(&mut self, site: usize, input: Input, sites: &mut Sites) {
        self.feed_all([(site, input)].into(), sites);
    }

    /// Write, then speak. Messages that are about no contract, such as adverts, arrive at once.
    fn feed_all(&mut self, mut inputs: VecDeque<(usize, Input)>, sites: &mut Sites) {
        use Message::{Propose, Refuse, Status, Unknown, Want};
        while let Some((site, input)) = inputs.pop_front() {
            self.states[site] = sites.step(site, (self.states[site], self.now, input));
            for &due in &sites[self.states[site]].outputs {
                match due {
                    Due::Message { from, to, number }
                        if !matches!(
                            sites.messages[number],
                            Propose { .. }
                                | Refuse { .. }
                                | Want(_)
                                | Message::WantWith(..)
                                | Status(_)
                                | Unknown { .. }
                        ) =>
                    {
                        inputs.push_back((to, Input::Message(from, number)))
                    }
                    // A repeat joins the copy that is still on its way.
                    Due::Message { .. } if self.due.contains(&due) => {}
                    _ => self.due.push(due),
                }
            }
        }
    }

    fn next_wake(&self, sites: &Sites) -> Option<(Time, usize)> {
        self.states.iter().enumerate().filter_map(|(site, state)| Some((sites[*state].wake?, site))).min()
    }

    fn pass_time(&mut self, until: Time, sites: &mut Sites) {
        while let Some((at, site)) = self.next_wake(sites).filter(|(at, _)| *at <= until) {
            self.now = at;
            self.feed(site, Input::Wake, sites);
        }
        self.now = until;
    }

    fn partners_up(&self, site: usize, sites: &Sites) -> Vec<usize> {
        let both_ways = sites.agreements.iter().flat_map(|&(one, other)| [(one, other), (other, one)]);
        both_ways.filter(|&(one, other)| one == site && self.is_up(other, sites)).map(|link| link.1).collect()
    }

    fn crash(&mut self, site: usize, sites: &mut Sites) {
        self.states[site] = sites.stopped(site, sites[self.states[site]].disk.clone());
        self.due.retain(|due| match due {
            Due::Exit(..) => true,
            Due::Message { from, to, .. } => ![from, to].contains(&&site),
            _ => due.rank().1 != site,
        });
        self.folders.iter_mut().for_each(|((host, _), folder)| folder.is_followed &= *host != site);
        self.due.push(Due::Restart(site));
        let partners = self.partners_up(site, sites).into_iter();
        self.feed_all(partners.map(|other| (other, Input::Disconnected(site))).collect(), sites);
    }

    fn restart(&mut self, site: usize, sites: &mut Sites) {
        self.lives[site] += 1;
        self.feed(site, Input::Open(self.lives[site] << 8 | site as u64), sites);
        for other in self.partners_up(site, sites) {
            self.feed_all([(site, Input::Connected(other)), (other, Input::Connected(site))].into(), sites);
        }
    }

    fn do_chore(&mut self, site: usize, contract: Hash, chore: Chore, sites: &mut Sites) {
        let mut folder = self.folders.remove(&(site, contract)).unwrap_or_default();
        let is_claimed = folder.started.is_some() || folder.exit.is_some();
        folder.is_followed |= matches!(chore, Chore::Launch { .. });
        if matches!(chore, Chore::Purge) && (folder.exit.is_some() || !is_claimed) {
            return;
        }
        if let Chore::Launch { permit, start_by } = chore
            && !is_claimed
            && self.now <= start_by
        {
            invariants::at_a_start(self, sites, permit);
            (self.has_started, folder.started) = (true, Some(self.now));
            self.due.push(Due::Exit(site, contract));
        }
        self.folders.insert((site, contract), folder);
        match (chore, folder.started, folder.exit) {
            (Chore::Launch { .. }, Some(at), None) => self.feed(site, Input::Started(contract, at), sites),
            (Chore::Purge, ..) | (Chore::Withdraw, Some(_), _) => {}
            _ => self.end(site, contract, End::Stopped, sites),
        }
    }

    /// Ends the job unless it has ended, or keeps it from starting, and tells a daemon that waits for that.
    fn end(&mut self, site: usize, contract: Hash, end: End, sites: &mut Sites) {
        self.due.retain(|due| *due != Due::Exit(site, contract));
        let folder = self.folders.get_mut(&(site, contract)).unwrap();
        let exit = *folder.exit.get_or_insert(Exit { started: folder.started, ended: self.now, end });
        if std::mem::take(&mut folder.is_followed) {
            self.feed(site, Input::Ended(contract, exit), sites);
        }
    }

    /// One line of a counterexample.
    pub(super) fn describe(&self, choice: Choice, sites: &Sites) -> String {
        use Choice::{Arrive, Duplicate, Lose, Take, Tear};
        let time = self.now - START;
        let due = match choice {
            Take(place) | Lose(place) | Duplicate(place) | Tear(place) => self.due[place],
            Arrive(place) => self.strays[place],
            _ => return format!("{time} {choice:?}"),
        };
        let Due::Message { from, to, number } = due else { return format!("{time} {choice:?} {due:?}") };
        let gist = match &sites.messages[number] {
            Message::Status(status) => match &status.progress {
                Progress::Ended(receipt) => format!("{:?} {:?}", status.proposal, receipt.outcome.ending),
                progress => format!("{:?} {progress:?}", status.proposal),
            },
            other => format!("{other:?}"),
        };
        format!("{time} {choice:?} from {from} to {to}: {gist}")
    }
}
