//! Arrays, and the bundles in which their short tasks travel.

use intertie_core::command::{Cancel, Retry, SetHeld};
use intertie_core::{
    ArraySpec, ArraySubmission, Arrival, Event, JobState, Launch, Output, Request, TaskCounts,
};
use intertie_protocol::{Ending, JobId, Outcome, Span};
use intertie_slurm_syntax::array::TaskIndices;
use intertie_slurm_syntax::series::Series;

use crate::federation::{FILE, Federation, HOME, HOST, MOMENT, SURELY_OVER, config};

const OK: Ending = Ending::Exited(0);

impl Federation {
    pub(crate) fn array(
        &mut self,
        tasks: u32,
        edit: impl FnOnce(&mut Request, &mut ArraySpec, &mut Vec<String>),
    ) -> JobId {
        let (mut submission, mut lines) = (self.submission(HOME, |_| {}), vec![]);
        let indices = TaskIndices::counting(tasks).ok();
        let series = Series { name: "sweep".into(), user: "ada".into(), first: 120_000_000, indices };
        let mut spec = ArraySpec { series, at_once: None, streams: None, chdir: None, has_lines: false };
        edit(&mut submission.request, &mut spec, &mut lines);
        self.execute(HOME, ArraySubmission { submission, spec, lines }).unwrap()
    }

    pub(crate) fn task(&self, array: JobId, position: u32) -> JobId {
        self.job(array).task_id(position).unwrap()
    }

    fn counts(&self, array: JobId) -> TaskCounts {
        self.site(HOME).count_tasks(&self.job(array)).unwrap()
    }

    /// Ends a launch at the host. The members of a bundle end in these ways, and any further ones have not started.
    fn finish(&mut self, launch: &Launch, endings: &[Ending]) {
        let contract = launch.proposal.id();
        let Some(bundle) = launch.task.bundle() else { return self.end(HOST, contract, endings[0]) };
        self.tell(HOST, Event::Ended(contract, Outcome { stdout: Some(FILE), ..self.outcome(OK) }));
        let endings = endings.iter().chain(std::iter::repeat(&Ending::NotStarted)).take(bundle.members.len());
        let members = endings.map(|ending| (self.outcome(*ending), Ok(Arrival::default()))).collect();
        self.tell(HOME, Event::Collected(contract, Ok(Arrival { members, ..Arrival::default() })));
    }

    /// Runs all that the host is given, in no time. Gives the indices that each launch has had.
    fn run_all(&mut self, ending_of: impl Fn(u32) -> Ending) -> Vec<Vec<u32>> {
        let mut all = Vec::new();
        while let launches = self.next_launches()
            && !launches.is_empty()
        {
            for launch in launches {
                all.push(indices(&launch));
                self.finish(&launch, &indices(&launch).into_iter().map(&ending_of).collect::<Vec<_>>());
            }
        }
        all
    }

    fn next_launches(&mut self) -> Vec<Launch> {
        self.wait(Span(20));
        self.launches(HOST)
    }

    /// Runs single tasks until the host has started a bundle.
    fn start_bundle(&mut self) -> Launch {
        loop {
            let launch = self.next_launches().remove(0);
            if launch.task.bundle().is_some() {
                self.tell(HOST, Event::Started(launch.proposal.id(), self.now));
                return launch;
            }
            self.finish(&launch, &[OK]);
        }
    }
}

fn indices(launch: &Launch) -> Vec<u32> {
    let own = launch.task.env.iter().find(|(name, _)| name == "SLURM_ARRAY_TASK_ID").map(|(_, index)| index);
    let members =
        launch.task.bundle().map(|bundle| bundle.members.iter().map(|member| &member.values[3]).collect());
    members.unwrap_or(Vec::from_iter(own)).into_iter().map(|index| index.parse().unwrap()).collect()
}

fn sorted(launches: Vec<Vec<u32>>) -> Vec<u32> {
    let mut all = launches.concat();
    all.sort_unstable();
    all
}

#[test]
fn a_million_tasks_take_a_handful_of_records_and_are_cancelled_at_once() {
    let mut sites = Federation::line(&[0, 2]);
    let array = sites.array(1_000_000, |_, _, _| {});
    assert!(sites.site(HOST).live_entries().count() >= 2 && sites.back_up(HOME).len() < 40);
    let last = sites.task(array, 999_999);
    assert_eq!(sites.why_waiting(last), "earlier tasks of its array come first");
    sites.execute(HOME, Cancel(array));
    for launch in sites.launches(HOST) {
        sites.finish(&launch, &[Ending::Cancelled]);
    }
    assert_eq!(sites.counts(array), TaskCounts { cancelled: 1_000_000, ..TaskCounts::default() });
    assert!(matches!(sites.job(last).state, JobState::Cancelled(_)));
    sites.assert_idle();
}

#[test]
fn short_tasks_go_in_bundles_and_each_runs_once_with_its_own_ending() {
    let mut sites = Federation::line(&[0, 2]);
    let array = sites.array(3000, |_, _, _| {});
    let launches = sites.run_all(|index| if index % 1000 == 0 { Ending::Exited(3) } else { OK });
    assert!(launches.len() < 30, "{}", launches.len());
    assert_eq!(sorted(launches), (1..=3000).collect::<Vec<_>>());
    assert_eq!(sites.counts(array), TaskCounts { done: 2997, failed: 3, ..TaskCounts::default() });
    assert_eq!(sites.job(array).note, "of 3000 tasks, 3 failed");
    let failed = sites.job(sites.task(array, 1999));
    assert_eq!(failed.attempt.unwrap().outcome.unwrap().ending, Ending::Exited(3));
    sites.assert_idle();
}

#[test]
fn long_tasks_run_alone() {
    let mut sites = Federation::line(&[0, 1]);
    let array = sites.array(12, |_, _, _| {});
    for _ in 0..12 {
        sites.wait(MOMENT);
        let (launch, started) = (sites.launches(HOST).remove(0), Some(sites.now));
        assert!(launch.task.bundle().is_none());
        sites.wait(Span::seconds(10));
        sites.tell(HOST, Event::Ended(launch.proposal.id(), Outcome { started, ..sites.outcome(OK) }));
    }
    sites.assert_done(array);
}

#[test]
fn tasks_whose_limit_is_the_longest_that_a_pool_allows_run_alone() {
    let mut sites = Federation::line(&[0, 1]);
    let array = sites.array(30, |request, _, _| request.duration = config(1).pools[0].longest);
    assert_eq!(sites.run_all(|_| OK).len(), 30);
    sites.assert_done(array);
}

#[test]
fn no_more_tasks_run_at_once_than_the_limit_even_if_one_is_released_late() {
    let mut sites = Federation::line(&[0, 8]);
    let array = sites.array(9, |_, spec, _| spec.at_once = Some(2));
    let late = sites.task(array, 7);
    sites.execute(HOME, SetHeld(late, true)).unwrap();
    sites.execute(HOME, SetHeld(late, false)).unwrap();
    let first = sites.next_launches();
    assert_eq!((first.len(), sites.why_waiting(late).contains("at most 2 tasks at once")), (2, true));
    sites.finish(&first[0], &[OK]);
    assert_eq!(sites.next_launches().iter().map(indices).collect::<Vec<_>>(), [[8]]);
}

#[test]
fn a_line_replaces_its_word_and_is_still_there_after_a_restart() {
    let mut sites = Federation::line(&[0, 1]);
    let array = sites.array(300, |_, spec, lines| {
        (spec.has_lines, *lines) = (true, (1..=300).map(|index| format!("file {index}")).collect())
    });
    sites.restart(HOME);
    assert_eq!(sites.job(sites.task(array, 299)).task.command, ["true", "file 300"]);
    let launch = sites.start_bundle();
    let member = launch.task.bundle().unwrap().members.last().unwrap();
    let line = format!("file {}", indices(&launch).last().unwrap());
    assert_eq!((&member.command.as_ref().unwrap()[1], member.values.last()), (&line, Some(&line)));
}

#[test]
fn the_members_behind_a_long_one_run_elsewhere_while_it_goes_on() {
    let mut sites = Federation::line(&[0, 1]);
    let array = sites.array(40, |_, _, _| {});
    let launch = sites.start_bundle();
    let (members, contract) = (indices(&launch), launch.proposal.id());
    sites.wait(launch.task.bundle().unwrap().slice + MOMENT);
    assert_eq!(sites.count(HOME, |output| matches!(output, Output::Peek { .. })), 1);
    sites.tell(HOME, Event::HandedBack(contract, 2));
    assert!(!sites.why_waiting(sites.task(array, members[2] - 1)).contains("runs in turn"));
    sites.finish(&launch, &[OK, OK]);
    let later = sorted(sites.run_all(|_| OK));
    assert_eq!(later, (members[2]..=40).collect::<Vec<_>>());
    sites.assert_done(array);
}

#[test]
fn cancelling_the_member_that_runs_on_ends_only_that_one() {
    let mut sites = Federation::line(&[0, 1]);
    let array = sites.array(40, |_, _, _| {});
    let launch = sites.start_bundle();
    let (members, is_stop) = (indices(&launch), |output: &Output| matches!(output, Output::Stop { .. }));
    for index in [members[1], members[3]] {
        sites.execute(HOME, Cancel(sites.task(array, index - 1)));
    }
    assert_eq!(sites.count(HOST, is_stop), 0);
    sites.tell(HOME, Event::HandedBack(launch.proposal.id(), 2));
    assert_eq!(sites.count(HOST, is_stop), 1);
    sites.finish(&launch, &[OK, Ending::Cancelled]);
    sites.run_all(|_| OK);
    assert_eq!(sites.counts(array), TaskCounts { done: 38, cancelled: 2, ..TaskCounts::default() });
}

#[test]
fn the_members_of_a_bundle_without_a_receipt_are_lost_until_it_comes() {
    let mut sites = Federation::line(&[0, 1]);
    let array = sites.array(20, |_, _, _| {});
    let launch = sites.start_bundle();
    let members = indices(&launch).len();
    sites.loses = |_, _| true;
    sites.tell(HOST, Event::Ended(launch.proposal.id(), Outcome { stdout: Some(FILE), ..sites.outcome(OK) }));
    sites.wait(SURELY_OVER + Span::minutes(15));
    assert_eq!(sites.counts(array).lost as usize, members);
    sites.loses = |_, _| false;
    sites.wait(Span::minutes(1));
    sites.finish(&launch, &vec![OK; members]);
    sites.run_all(|_| OK);
    sites.assert_done(array);
}

#[test]
fn a_retry_of_what_has_failed_runs_only_that_under_the_same_ids() {
    let mut sites = Federation::line(&[0, 2]);
    let array = sites.array(500, |_, _, _| {});
    assert!(sites.execute(HOME, Retry { job: array, only_failed: true }).is_err());
    sites.run_all(|index| if index % 100 == 0 { Ending::Exited(1) } else { OK });
    sites.execute(HOME, Retry { job: sites.task(array, 99), only_failed: true }).unwrap();
    assert_eq!(sorted(sites.run_all(|_| OK)), [100]);
    sites.execute(HOME, Retry { job: array, only_failed: true }).unwrap();
    assert_eq!((sites.counts(array).done, sites.job(sites.task(array, 499)).is_live()), (496, true));
    assert_eq!(sorted(sites.run_all(|_| OK)), [200, 300, 400, 500]);
    sites.assert_done(array);
    sites.execute(HOME, Retry { job: array, only_failed: false }).unwrap();
    assert_eq!(sorted(sites.run_all(|_| OK)).len(), 500);
    assert_eq!(sites.counts(array), TaskCounts { done: 500, ..TaskCounts::default() });
}

#[test]
fn a_held_array_starts_nothing_more_until_it_is_released() {
    let mut sites = Federation::line(&[0, 1]);
    let array = sites.array(200, |_, _, _| {});
    let launch = sites.start_bundle();
    sites.execute(HOME, SetHeld(array, true)).unwrap();
    sites.finish(&launch, &[OK]);
    sites.restart(HOME);
    assert!(sites.run_all(|_| OK).is_empty() && sites.why_waiting(array).contains("it is held"));
    sites.execute(HOME, SetHeld(array, false)).unwrap();
    sites.run_all(|_| OK);
    sites.assert_done(array);
}
