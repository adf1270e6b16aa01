//! The rules that link a contract's documents. Each case breaks one rule and keeps all the others.

use intertie_protocol::*;

use crate::sample::*;

const ELSE: Hash = Hash([0xee; 32]);

#[test]
fn a_contract_is_valid_at_every_stage() {
    let mut evidence = SOUND.evidence();
    let keys = evidence.verify().unwrap();
    assert_eq!([NORTH, SOUTH].map(|party| keys.name(party.id()).unwrap().as_str()), ["north", "south"]);
    evidence.contract.received = None;
    assert_eq!(verdict(&evidence), Ok(()));
    evidence.contract.receipt = None;
    assert_eq!(verdict(&evidence), Ok(()));
    evidence.contract.permit = None;
    assert_eq!(verdict(&evidence), Ok(()));
}

#[test]
fn the_path_ends_at_the_consumer() {
    let recipe = Recipe { proposal: |p| p.path.push(EAST.id()), ..SOUND };
    refused(recipe, "the path does not end at the consumer");
}

#[test]
fn the_grant_names_the_proposal() {
    refused(Recipe { grant: |g| g.contract = ELSE, ..SOUND }, "the grant is for another proposal");
}

#[test]
fn the_proposal_names_the_charter_and_its_vo() {
    refused(Recipe { proposal: |p| p.charter = ELSE, ..SOUND }, "the contract names another charter");
    refused(Recipe { proposal: |p| p.vo = OTHER_VO, ..SOUND }, "the contract names another charter");
}

const FORWARDED: Recipe =
    Recipe { proposal: |p| p.path.insert(0, EAST.id()), signers: &[(Permit::TAG, EAST)], ..SOUND };

#[test]
fn the_home_site_vouches_for_the_vo() {
    let reason = "the home site may not vouch for this VO";
    refused(Recipe { charter: |c| c.vouchers = vec![EAST.id()], ..SOUND }, reason);
    accepted(Recipe { charter: |c| c.vouchers = vec![EAST.id()], ..FORWARDED });
    refused(Recipe { charter: |c| c.vouchers = vec![NORTH.id()], ..FORWARDED }, reason);
}

#[test]
fn the_home_site_signs_the_permit_of_a_forwarded_job() {
    accepted(FORWARDED);
    refused(Recipe { signers: &[], ..FORWARDED }, "intertie/permit/1 is signed by the wrong site");
}

#[test]
fn the_proposal_names_the_agreement() {
    let reason = "the contract names another agreement";
    refused(Recipe { proposal: |p| p.agreement = Some(ELSE), ..SOUND }, reason);
    refused(Recipe { proposal: |p| p.agreement = None, ..SOUND }, reason);
    assert_eq!(verdict(&Evidence { agreement: None, ..SOUND.evidence() }), Err(reason.into()));
}

#[test]
fn only_a_contract_with_oneself_needs_no_agreement() {
    accepted(Recipe { agreed: false, provider: NORTH, ..SOUND });
    refused(Recipe { agreed: false, ..SOUND }, "a contract between two sites needs an agreement");
}

#[test]
fn a_site_has_no_agreement_with_itself() {
    let recipe = Recipe { provider: NORTH, offer: |o| o.give = o.take.clone(), ..SOUND };
    refused(recipe, "an agreement needs two sites");
}

#[test]
fn the_acceptance_names_the_offer() {
    refused(Recipe { acceptance: |a| a.offer = ELSE, ..SOUND }, "the acceptance is for another offer");
}

#[test]
fn the_agreement_is_between_consumer_and_provider() {
    let reason = "the agreement is between other sites";
    refused(Recipe { signers: &[(Offer::TAG, EAST)], ..SOUND }, reason);
    let signers = &[(Acceptance::TAG, EAST)];
    refused(Recipe { signers, offer: |o| o.partner = EAST.id(), ..SOUND }, reason);
}

#[test]
fn the_terms_are_those_that_the_provider_lends() {
    let by_provider = Recipe { signers: &[(Offer::TAG, SOUTH), (Acceptance::TAG, NORTH)], ..SOUND };
    let turned = |o: &mut Offer| (o.partner, o.give, o.take) = (NORTH.id(), o.take.clone(), o.give.clone());
    accepted(Recipe { offer: turned, ..by_provider });
    let unturned = Recipe { offer: |o| o.partner = NORTH.id(), ..by_provider };
    refused(unturned, "the agreement does not cover the VO");
}

#[test]
fn the_agreement_covers_the_vo() {
    let recipe = Recipe { offer: |o| o.take.vos = vec![OTHER_VO], ..SOUND };
    refused(recipe, "the agreement does not cover the VO");
}

#[test]
fn all_nodes_together_fit_the_agreement() {
    let reason = "the contract is larger than the agreement allows";
    accepted(Recipe { offer: |o| o.take.at_once = amount(8, 16, 2), ..SOUND });
    refused(Recipe { offer: |o| o.take.at_once.cpus = 7, ..SOUND }, reason);
    refused(Recipe { offer: |o| o.take.at_once.memory = (16 << 30) - 1, ..SOUND }, reason);
    refused(Recipe { offer: |o| o.take.at_once.gpus = 1, ..SOUND }, reason);
}

#[test]
fn the_duration_fits_the_agreement() {
    accepted(Recipe { proposal: |p| p.duration = Span::hours(4), ..SOUND });
    let recipe = Recipe { proposal: |p| p.duration = Span::hours(4) + Span(1), ..SOUND };
    refused(recipe, "the contract is longer than the agreement allows");
}

#[test]
fn the_contract_ends_within_the_agreement() {
    let reason = "the contract outlasts the agreement";
    accepted(Recipe { offer: |o| o.expires = START + Span::minutes(80), ..SOUND });
    refused(Recipe { offer: |o| o.expires = START + Span::minutes(80) - Span(1), ..SOUND }, reason);
    refused(Recipe { proposal: |p| p.start_by = Time::NEVER, ..SOUND }, reason);
}

#[test]
fn rates_and_preemption_are_the_agreements() {
    let reason = "the contract's rates or preemption are outside the agreement's";
    refused(Recipe { proposal: |p| p.rates.cpu_hour -= 1, ..SOUND }, reason);
    accepted(Recipe { proposal: |p| p.rates.cpu_hour = 2000, ..SOUND });
    refused(Recipe { proposal: |p| p.rates.gpu_hour += 1, ..SOUND }, reason);
    refused(Recipe { proposal: |p| p.preemptible = true, ..SOUND }, reason);
}

#[test]
fn the_permit_names_the_contract_and_its_provider() {
    refused(Recipe { permit: |p| p.contract = ELSE, ..SOUND }, "the permit is for another contract");
    refused(Recipe { permit: |p| p.site = EAST.id(), ..SOUND }, "the permit is for another contract");
}

#[test]
fn the_permit_names_the_job_and_its_attempt() {
    refused(Recipe { permit: |p| p.job = JobId(ELSE.0), ..SOUND }, "the permit is for another attempt");
    refused(Recipe { permit: |p| p.attempt = 2, ..SOUND }, "the permit is for another attempt");
}

#[test]
fn the_receipt_names_the_contract() {
    refused(Recipe { receipt: |r| r.contract = ELSE, ..SOUND }, "the receipt is for another contract");
}

#[test]
fn the_permit_that_a_receipt_names_is_present() {
    let reason = "the receipt names another permit";
    refused(Recipe { receipt: |r| r.permit = Some(ELSE), ..SOUND }, reason);
    assert_eq!(verdict(&edited(SOUND.evidence(), |e| e.contract.permit = None)), Err(reason.into()));
}

#[test]
fn a_contract_may_lapse_with_or_without_a_permit_on_its_way() {
    let outcome = |o: &mut Outcome| *o = Outcome::bare(Ending::NotStarted, START, "no permit came in time");
    let lapsed = Recipe { outcome, receipt: |r| r.permit = None, ..SOUND };
    accepted(lapsed);
    assert_eq!(verdict(&edited(lapsed.evidence(), |e| e.contract.permit = None)), Ok(()));
}

#[test]
fn the_cost_follows_from_the_rates() {
    refused(Recipe { receipt: |r| r.cost += 1, ..SOUND }, "the cost does not follow from the rates");
    refused(Recipe { receipt: |r| r.cost -= 1, ..SOUND }, "the cost does not follow from the rates");
}

#[test]
fn the_cost_is_for_the_time_held_rounded_down_and_never_overflows() {
    let proposal = Proposal::clone(&SOUND.evidence().contract.proposal);
    let ran = |started, ended| Outcome { started, ..Outcome::bare(Ending::Exited(0), ended, "") };
    // Eight CPUs and two GPUs cost 108,000 an hour, and are booked for one.
    for (started, ended, cost) in [
        (Some(START), START + Span::minutes(30), 54_000),
        (Some(START), START + Span(99), 2),
        (Some(START), START + Span::hours(5), 108_000),
        (Some(START), START - Span(1), 0),
        (None, START, 0),
    ] {
        assert_eq!(proposal.cost(&ran(started, ended)), cost, "{started:?} to {ended:?}");
    }
    let dearest = Rates { cpu_hour: u64::MAX, gpu_hour: u64::MAX };
    assert_eq!(dearest.price(Amount::UNLIMITED, Span::LONGEST), u64::MAX);
}

#[test]
fn the_files_together_fit_the_output_limit() {
    let reason = "the files exceed the output limit";
    refused(Recipe { outcome: |o| o.stderr = Some(Blob { hash: ELSE, size: 1 }), ..SOUND }, reason);
    refused(Recipe { outcome: |o| o.stderr = Some(Blob { hash: ELSE, size: u64::MAX }), ..SOUND }, reason);
}

#[test]
fn a_reservation_leaves_no_files() {
    let reservation = Recipe { proposal: reserve, ..SOUND };
    accepted(Recipe { outcome: |o| (o.stdout, o.outputs) = (None, None), ..reservation });
    refused(reservation, "the files exceed the output limit");
}

#[test]
fn the_countersignature_names_the_receipt() {
    let reason = "the countersignature is for another receipt";
    refused(Recipe { received: |r| r.receipt = ELSE, ..SOUND }, reason);
    assert_eq!(verdict(&edited(SOUND.evidence(), |e| e.contract.receipt = None)), Err(reason.into()));
}

#[test]
fn a_site_in_between_can_only_repeat_the_request_and_the_hosts_receipt() {
    let sound = || chain(|_| {}, |_| {});
    assert_eq!(verdict(&sound()), Ok(()));
    let differs = "the receipt differs from that of the site that had the job";
    let resign = |e: &mut Evidence| {
        e.contract.original = Some(SOUTH.key().sign(Receipt::clone(e.contract.original.as_ref().unwrap())))
    };
    for (evidence, reason) in [
        (chain(|p| p.user = "bob".into(), |_| {}), "a further contract is for another request"),
        (chain(|_| {}, |r| r.outcome.ending = Ending::Exited(0)), differs),
        (edited(sound(), |e| e.contract.original = None), differs),
        (edited(sound(), resign), "intertie/receipt/1 is signed by the wrong site"),
        (edited(sound(), |e| e.contract.onward.clear()), "the chain of contracts is broken"),
    ] {
        assert_eq!(verdict(&evidence), Err(reason.into()));
    }
}

#[test]
fn a_forwarded_job_needs_transit() {
    refused(
        Recipe { offer: |o| o.take.transit = false, ..FORWARDED },
        "the agreement does not allow transit",
    );
}
