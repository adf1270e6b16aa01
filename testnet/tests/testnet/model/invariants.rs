//! What must hold. The job may not be rerun, and site 0 is its home.

use intertie_core::{JobState, Output};
use intertie_protocol::{Contract, Ending, Fingerprint, Hash, Message, Progress, Signed};

use super::sites::{Disk, Input, Sites};
use super::world::World;

/// Grant, permit, receipt and countersignature.
fn documents(contract: Option<&Contract>) -> [Option<Hash>; 4] {
    contract.map(|contract| Fingerprint::of(contract).documents).unwrap_or_default()
}

fn holds(disk: &Disk, contract: Hash, expected: [Option<Hash>; 4]) -> bool {
    let held = documents(disk.contract(contract));
    expected.into_iter().zip(held).all(|(expected, held)| expected.is_none() || expected == held)
}

/// Nothing spoken is lost, wherever a crash falls: it is on the disk when it is said, and stays there.
pub(super) fn of_a_step(before: &Disk, after: &Disk, outputs: &[Output], input: Input) {
    for contract in before.contracts() {
        assert!(
            holds(after, contract.id(), documents(Some(contract))),
            "a stored document changed or is gone"
        );
    }
    for output in outputs {
        let (contract, spoken) = match output {
            Output::Send(_, Message::Status(status)) => {
                let receipt = if let Progress::Ended(one) = &status.progress { Some(one.id()) } else { None };
                (status.proposal.id(), [Some(status.grant.id()), None, receipt, None])
            }
            Output::Send(_, Message::Want(want) | Message::WantWith(want, _)) => {
                let (permit, received) = (want.permit.as_ref(), want.received.as_ref());
                (want.contract, [None, permit.map(Signed::id), None, received.map(Signed::id)])
            }
            Output::Launch(launch) => (launch.proposal.id(), [None, Some(launch.permit.id()), None, None]),
            _ => continue,
        };
        assert!(holds(after, contract, spoken), "a crash would lose what was spoken: {output:?}");
    }
    if input == Input::Submit || before.job().is_some() {
        let job = after.job().expect("a crash would lose the job");
        let is_cancelled = input == Input::Cancel || before.job().is_some_and(|job| job.cancelled);
        assert!(!is_cancelled || job.cancelled || !job.is_live(), "a crash would lose the cancel");
    }
}

/// Only a receipt that says that the job did not start closes a permit.
fn open_permits(home: &Disk) -> Vec<Hash> {
    let is_open = |contract: &&Contract| {
        contract.receipt.as_ref().is_none_or(|receipt| receipt.outcome.ending != Ending::NotStarted)
    };
    home.contracts().filter(is_open).filter_map(|contract| contract.permit.as_ref().map(Signed::id)).collect()
}

pub(super) fn of_the_disks(disks: &[&Disk]) {
    assert!(open_permits(disks[0]).len() <= 1, "the job has a second open permit");
    for (site, disk) in disks.iter().enumerate() {
        for (contract, other) in
            disk.contracts().flat_map(|one| disks[..site].iter().map(move |to| (one, to)))
        {
            let pairs = documents(Some(contract)).into_iter().zip(documents(other.contract(contract.id())));
            let mut copies = pairs.filter_map(|(own, theirs)| own.zip(theirs));
            assert!(copies.all(|(own, theirs)| own == theirs), "two copies of a document differ");
        }
    }
}

pub(super) fn at_a_start(world: &World, sites: &Sites, permit: Hash) {
    assert!(!world.has_started, "the job starts a second time");
    assert!(
        open_permits(world.disks(sites)[0]) == [permit],
        "the job starts without a permit that home has stored"
    );
}

/// Gives a name for how the job ended.
pub(super) fn at_the_end(world: &World, sites: &Sites) -> &'static str {
    let disks = world.disks(sites);
    for contract in disks.iter().flat_map(|disk| disk.contracts()) {
        assert!(contract.received.is_some(), "a contract is not settled");
        for party in [contract.consumer(), contract.provider()] {
            assert!(
                disks[sites.place(party)].contract(contract.id()) == Some(contract),
                "the ledgers differ"
            );
        }
    }
    let job = disks[0].job().unwrap();
    let is_first = job.attempt.as_ref().is_some_and(|attempt| attempt.number == 1);
    match job.state {
        JobState::Done(_) if world.has_started && is_first => "done",
        JobState::Done(_) if world.has_started => "done at a later attempt",
        JobState::Cancelled(_) if world.is_cancelled => "cancelled",
        JobState::Failed(_) => "failed",
        JobState::Lost(_) => "lost",
        state => panic!("the job cannot end as {state:?}"),
    }
}
