//! Giving up on the contracts with a partner that is gone for good, and taking them up again if it comes back after all.

use intertie_protocol::{Contract, Refusal, RuleName, SiteId, Time};

use super::facts::hand_out_facts;
use super::startup::restore_entry;
use crate::base::retained_until;
use crate::records::{Entry, WriteOff};
use crate::state::State;

/// Whether the contract still binds its host to keep files for the job's user, who may yet come for them.
fn keeps_results(contract: &Contract, now: Time) -> bool {
    let files = contract
        .receipt
        .iter()
        .flat_map(|receipt| [receipt.outcome.stdout, receipt.outcome.stderr, receipt.outcome.outputs]);
    files.flatten().next().is_some() && retained_until(contract).is_some_and(|until| now < until)
}

/// Writes off the contracts that are surely over, and returns the number of those that stay open.
pub(super) fn write_off(state: &mut State, partner: SiteId) -> Result<usize, Refusal> {
    let (base, name) = (&state.base, state.name_of(partner));
    if base.cx.is_connected(partner) {
        let reason = format!("{name} is connected, so its contracts are settled in the usual way");
        return Err(Refusal::never(RuleName::LedgerWriteOff, reason));
    }
    if base.agreements.is_active_with(partner, base.cx.now) {
        let reason = format!("an agreement with {name} is in force; `intertie agreement end {name}` ends it");
        return Err(Refusal::never(RuleName::LedgerWriteOff, reason));
    }
    let (me, now) = (base.cx.me, base.cx.now);
    let open = |state: &State| -> Vec<Entry> {
        state.live_entries().filter(|entry| entry.contract.other(me) == partner).cloned().collect()
    };
    for Entry { contract, upstream, .. } in open(state) {
        let is_own = contract.consumer() == me && upstream.is_none();
        if is_own && !keeps_results(&contract, now) && !state.base.is_frozen(contract.id()) {
            state.consumer.countersign(
                &mut state.base,
                contract.id(),
                Err(format!("{name} has been written off")),
            );
        }
    }
    hand_out_facts(state);
    let known = state.base.accounts.write_off_of(partner).cloned();
    let mut record = known.unwrap_or(WriteOff { partner, since: now, contracts: Some(vec![]), cost: 0 });
    for Entry { contract, .. } in open(state) {
        let State { base, consumer, provider, .. } = state;
        let (id, proposal, listed) =
            (contract.id(), &contract.proposal, record.contracts.get_or_insert_default());
        // A job that passes through has a second contract, with a site that still waits for it.
        let is_over = match contract.consumer() == me {
            true => !proposal.is_forwarded() && contract.receipt.is_none() && consumer.is_given_up(base, id),
            false => {
                contract.onward.is_empty()
                    && contract.receipt.is_some()
                    && !keeps_results(&contract, now)
                    && provider.reservation(proposal.tenancy()).is_none()
            }
        };
        if !is_over || listed.len() == WriteOff::MOST {
            continue;
        }
        listed.push(id);
        base.contracts.edit(id).is_written_off = true;
        if let Some(receipt) = &contract.receipt {
            record.cost = record.cost.saturating_add(receipt.cost);
            base.accounts.unexpose(&contract);
            provider.on_settled(base, id);
        } else {
            consumer.stop_watching(base, id);
        }
    }
    state.base.accounts.note_write_off(&mut state.base.cx, record);
    state.base.peers.review_directory_soon();
    Ok(open(state).len())
}

/// Opens the contracts with a partner again, before anything that it says is heard.
pub(super) fn take_up_again(state: &mut State, partner: SiteId) {
    let Some(mut record) = state.base.accounts.write_off_of(partner).cloned() else { return };
    for id in record.contracts.take().unwrap_or_default() {
        if let Some(entry) = state.base.look_up(id).filter(|entry| entry.is_written_off) {
            // The files of a guest were deleted with the write-off.
            restore_entry(state, Entry { is_written_off: false, slot: None, ..entry });
            state.base.contracts.edit(id);
        }
    }
    state.base.accounts.note_write_off(&mut state.base.cx, record);
    state.base.peers.review_directory_soon();
}
