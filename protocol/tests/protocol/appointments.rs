//! A sublet's chain of contracts, back to the owner of its nodes.

use intertie_protocol::*;

use crate::sample::{self, EAST, NORTH, Party, Recipe, SOUND, SOUTH, edited};

/// East takes up a sublease of north's reservation at south. The edits are to the sublease, and to what east asks for.
fn sublet(
    signer: Party,
    give: fn(&mut Sublease),
    ask: fn(&mut Proposal),
    has_whole: bool,
) -> Result<(), String> {
    let Evidence { certificates, contract: whole, .. } =
        Recipe { proposal: sample::reserve, ..SOUND }.evidence();
    let sublease = signer.key().sign(edited(sample::sublease(&whole.proposal), give));
    let proposal = Proposal {
        provider: NORTH.id(),
        path: vec![EAST.id()],
        onward: vec![SOUTH.id()],
        shape: sublease.shape,
        not_before: sublease.start,
        duration: sublease.duration,
        appointment: Some(
            Appointment { within: Some(sublease.within), sublease: Some(sublease), ..Default::default() }
                .into(),
        ),
        ..Proposal::clone(&whole.proposal)
    };
    let proposal = EAST.key().sign(edited(proposal, ask));
    let further =
        NORTH.key().sign(proposal.passed_on(whole.proposal.agreement, 1, Rates::default()).unwrap());
    let grant = |by: Party, contract, downstream| {
        by.key().sign(Grant { contract, downstream, ..Grant::clone(&whole.grant) })
    };
    let contract = Contract {
        onward: vec![Leg { grant: grant(SOUTH, further.id(), None), proposal: further.clone() }],
        wholes: Vec::from_iter(
            has_whole.then(|| Leg { proposal: whole.proposal.clone(), grant: whole.grant.clone() }),
        ),
        ..Contract::new(proposal.clone(), grant(NORTH, proposal.id(), Some(further.id())))
    };
    let mut keys = Keyring::default();
    certificates.iter().for_each(|certificate| assert!(keys.add(certificate).is_ok()));
    contract.verify_grant(&keys).map_err(|invalid| invalid.to_string())
}

#[test]
fn a_sublet_verifies_only_as_a_part_of_its_holders_reservation() {
    assert_eq!(sublet(NORTH, |_| {}, |_| {}, true), Ok(()));
    let refused = |result: Result<(), String>, reason: &str| assert_eq!(result, Err(reason.into()));
    refused(sublet(NORTH, |_| {}, |_| {}, false), "the chain of reservations does not reach their owner");
    refused(sublet(NORTH, |_| {}, |asked| asked.shape.nodes = 2, true), "it differs from its sublease");
    refused(sublet(NORTH, |given| given.shape.nodes = 3, |_| {}, true), "it is larger than its reservation");
    refused(
        sublet(NORTH, |given| given.shape.each.gpus = 2, |_| {}, true),
        "it is larger than its reservation",
    );
    let late = sublet(NORTH, |given| given.duration = Span::minutes(61), |_| {}, true);
    refused(late, "it is not within the time of its reservation");
    refused(sublet(NORTH, |given| given.to = SOUTH.id(), |_| {}, true), "the reservation is another site's");
    refused(sublet(NORTH, |given| given.within.0[0] ^= 1, |_| {}, true), "it names another reservation");
    assert!(sublet(EAST, |_| {}, |_| {}, true).is_err());
}

#[test]
fn a_list_of_hosts_is_plain_text() {
    let reason = "a list of hosts is not plain, or exceeds 4096 bytes";
    sample::refused(Recipe { grant: |grant| grant.hosts = "n1;reboot".into(), ..SOUND }, reason);
    sample::refused(Recipe { permit: |permit| permit.fellows[0].hosts = "$(x)".into(), ..SOUND }, reason);
}
