//! Shows that the checkers can fail. Each bug is switched on in turn, and the promise that it breaks must be found broken.

use intertie_core::Condition;
use intertie_policy::{Bug, opportunistic};
use intertie_sim::faults::{self, Act, Script, Stage, at};

/// Every bug must show under one of so many seeds.
const SEEDS: u64 = 1000;

const BUGS: [(Bug, &str); 36] = [
    (Bug::AllowanceUnreleased, "quotas hold across sites"),
    (Bug::BackupTrusted, "a restore reruns nothing, and catches up"),
    (Bug::BorrowedTwice, "balances sum to zero"),
    (Bug::DrainIgnored, "a site can leave on its own"),
    (Bug::EvictionForgotten, "guests yield, and only those that may"),
    (Bug::ExpiryIgnored, "no agreement, no service"),
    (Bug::FeaturesUnchecked, "a job gets all that it asks for"),
    (Bug::TreesNotStaged, "a job gets all that it asks for"),
    (Bug::OutboundUnchecked, "a job gets all that it asks for"),
    (Bug::GossipNotRepaired, "a federation is closed, and finds itself"),
    (Bug::HoldIgnored, "a job waits for its release and its begin time"),
    (Bug::HomeLeft, "a home-bound job stays at home"),
    (Bug::KeepIgnored, "home users come first"),
    (Bug::KeeperUnfenced, "charters never fork"),
    (Bug::LostTakenForFailed, "a job waits for its dependency"),
    (Bug::MaintenanceIgnored, "a site can leave on its own"),
    (Bug::RevocationIgnored, "a site can leave on its own"),
    (Bug::MemberTakenBack, "no task runs twice or vanishes"),
    (Bug::MembersForgotten, "no task runs twice or vanishes"),
    (Bug::NoDeadline, "nothing is stuck"),
    (Bug::NoTeardown, "every set-up has its teardown"),
    (Bug::OutageIgnored, "the batch system has the last word"),
    (Bug::PapersNotRepeated, "negotiations end in one version"),
    (Bug::PartRefused, "all parts or none"),
    (Bug::PermitLeftOut, "ledgers agree"),
    (Bug::RefusalFinal, "no job waits beside an idle partner"),
    (Bug::ReplyBeforeFlush, "nothing acknowledged is lost"),
    (Bug::RoomForgotten, "no room on a disk is promised twice"),
    (Bug::ScriptLeft, "no script is left in the batch system"),
    (Bug::SecondPermit, "no job runs twice"),
    (Bug::ShrinkIgnoresContents, "parts never exceed the whole"),
    (Bug::SilentFailure, "every no has a reason"),
    (Bug::SkewIgnored, "new contracts need a sound footing"),
    (Bug::SkippedLimit, "no overcommitment"),
    (Bug::StaleCardKept, "a federation is closed, and finds itself"),
    (Bug::TransitUnasked, "chains are whole"),
];

/// A parent's host falls silent until the parent is lost, and then reports it done. Seeds seldom draw that.
fn lost_parent() -> Script {
    let mut script = Script::line(&[0, 1]);
    let parent = script.acts.len();
    script.submit(at(60), 0, (1, at(10)), |_| {});
    script.submit(at(61), 0, (1, at(10)), |_| {});
    let Some((when, Act::Submit(site, submission))) = script.acts.pop() else {
        panic!("it has just been added")
    };
    let child = Stage {
        submission,
        array: None,
        parents: vec![(Condition::Succeeded, parent)],
        is_any: false,
        takes_results: false,
    };
    script.acts.extend([(when, Act::Stage(site, child.into())), (at(30), Act::FallSilent(1, at(3000)))]);
    script
}

/// A home job needs the nodes of a long guest in an opportunistic pool. Seeds seldom leave those two alone for minutes.
fn long_guest() -> Script {
    let mut script = Script::line(&[0, 2]);
    script.plans[1].policy.pools[0].attributes.push(opportunistic(at(30)));
    script.submit(at(60), 0, (2, at(3000)), |request| request.rerun = true);
    script.submit(at(200), 1, (2, at(10)), |_| {});
    script
}

#[test]
fn every_planted_bug_is_caught() {
    lost_parent().keeps_the_promises(0);
    long_guest().keeps_the_promises(0);
    let is_missed = |(bug, promise): &&(Bug, &str)| {
        bug.plant();
        let trial = |seed| match bug {
            Bug::LostTakenForFailed => faults::follow(lost_parent(), seed, false),
            Bug::EvictionForgotten => faults::follow(long_guest(), seed, false),
            _ => faults::run(seed, false),
        };
        let first = (0..SEEDS).find(|seed| trial(*seed).broken.is_some_and(|(broken, _)| broken == *promise));
        println!("{bug:?} breaks \"{promise}\" first under seed {first:?}");
        first.is_none()
    };
    let missed: Vec<_> = BUGS.iter().filter(is_missed).collect();
    assert!(missed.is_empty(), "no seed has caught {missed:?}");
}
