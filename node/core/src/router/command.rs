//! What users, admins and the driver can ask a site to do. Each command is plain data, which
//! [`Site::execute`](crate::Site::execute) takes.

use intertie_policy::Deal;
use intertie_protocol::{
    Edit, Evidence, Hash, Invitation, JobId, Name, Plea, Refusal, RuleName, Signed, SiteId, Sublease, Task,
    Time, VoId, Wish,
};

use super::facts::hand_out_facts;
use super::messages::take_all_back;
use super::startup::put_in_force;
use super::write_offs::write_off;
use crate::agreements::Invite;
use crate::base::Base;
use crate::coallocations::{Resizing, Sublet, check_ever_bookable, sign_sublease};
use crate::config::SiteConfig;
use crate::eligibility::open_questions;
use crate::ids::{ContractId, OfferId, ReservationId};
use crate::interface::{Dropped, Question};
use crate::jobs::{ArraySubmission, Rejection, Submission, Submitted, Verdict, check_request};
use crate::records::{Archived, ArraySpec, Drain, Entry, Job, JobState, Request, Role};
use crate::state::{State, booking, governing};
use crate::vos::Governor;

pub trait Command: std::fmt::Debug {
    type Reply;

    /// Only the site can call this, since nobody else can get at its state to change it.
    #[doc(hidden)]
    fn run(self, state: &mut State) -> Self::Reply;
}

/// Says which machine carries out a command, and what the reply is.
macro_rules! route {
    ($command:ty => $reply:ty, |$own:pat_param, $state:pat_param| $body:expr) => {
        impl Command for $command {
            type Reply = $reply;

            fn run(self, state: &mut State) -> $reply {
                let ($own, $state) = (self, state);
                $body
            }
        }
    };
}

route! { Submission => Result<JobId, Rejection>, |submission, state| submit(state, submission, None) }

route! { ArraySubmission => Result<JobId, Rejection>, |ArraySubmission { submission, spec, lines }, state| {
    submit(state, submission, Some((spec, lines)))
} }

fn submit(
    State { base, links, consumer, jobs, coallocations, .. }: &mut State,
    submission: Submission,
    array: Option<(ArraySpec, Vec<String>)>,
) -> Result<JobId, Rejection> {
    let (spec, lines) = array.unzip();
    let lines = lines.unwrap_or_default();
    match jobs.receive(base, submission, spec, &lines, coallocations.count_waiting())? {
        Submitted::Before(id) => Ok(id),
        Submitted::New(job) => {
            if job.request.coallocation.is_some() {
                check_ever_bookable(base, links, jobs, &job).map_err(Rejection::Refused)?;
            }
            jobs.accept(base, consumer, *job, lines)
        }
    }
}

/// Cancels a job or a reservation. Does nothing if it is already over.
#[derive(Clone, Debug)]
pub struct Cancel(pub JobId);

route! { Cancel => (), |Cancel(id), state| {
    if state.jobs.single_out(&mut state.base, &mut state.consumer, id).is_err() {
        return state.jobs.cancel_member(&mut state.base, &mut state.consumer, id);
    }
    let (coallocations, mut with) = booking(state);
    coallocations.cancel(&mut with, id)
} }

/// Holds a job that has not started, or with `false` releases it.
#[derive(Clone, Debug)]
pub struct SetHeld(pub JobId, pub bool);

route! { SetHeld => Result<(), Refusal>, |SetHeld(id, is_held), State { base, consumer, jobs, .. }| {
    jobs.single_out(base, consumer, id)?;
    jobs.set_held(base, consumer, id, is_held)
} }

/// Lets a job that is over run again, under the same id. With `only_failed`, whatever is done stays so.
#[derive(Clone, Debug)]
pub struct Retry {
    pub job: JobId,
    pub only_failed: bool,
}

route! { Retry => Result<(), Refusal>, |Retry { job, only_failed }, State { base, consumer, jobs, .. }| {
    jobs.retry(base, consumer, job, only_failed)
} }

/// Finds what the batch system should be asked before this request is submitted or explained.
#[derive(Clone, Debug)]
pub struct FindQuestions(pub Request);

route! { FindQuestions => Vec<Question>, |FindQuestions(request), state| {
    if check_request(&request).is_ok() { open_questions(&state.base, &request) } else { vec![] }
} }

/// Finds a verdict for each way in which a site could serve a request. Nothing is booked.
#[derive(Clone, Debug)]
pub struct Explain(pub Request);

route! { Explain => Result<Vec<(SiteId, Verdict)>, Rejection>, |Explain(request), State { base, jobs, .. }| {
    check_request(&request)?;
    let job = jobs.new_job(&base.cx, JobId([0; 32]), request, Task::default());
    Ok(jobs.verdicts(base, &job))
} }

/// Finds the verdicts for a job that has been submitted, as [`Explain`] does for a request. A job that is over has no
/// verdicts.
#[derive(Clone, Debug)]
pub struct ExplainJob(pub JobId);

route! { ExplainJob => Vec<(SiteId, Verdict)>, |ExplainJob(id), state| explain_job(state, id) }

fn explain_job(state: &mut State, id: JobId) -> Vec<(SiteId, Verdict)> {
    let Some(job) = &state.job(id).filter(Job::is_live) else { return vec![] };
    if job.request.coallocation.is_none() && job.state == JobState::Waiting {
        return state.jobs.verdicts(&mut state.base, job);
    }
    let (reason, start) = state.why_waiting(job);
    let waits = (!job.is_running()).then(|| Refusal::later(RuleName::ContractBooked, reason, start));
    let tried =
        state.coallocations.refusals_of(id).iter().map(|(site, refusal)| (*site, Some(refusal.clone())));
    let mut verdicts: Vec<_> = tried.chain(job.parts().map(|part| (part.site, waits.clone()))).collect();
    if verdicts.is_empty() && job.is_live() {
        verdicts.push((job.current_attempt().map_or(state.id(), |attempt| attempt.site), waits));
    }
    let mut verdicts: Vec<_> =
        verdicts.into_iter().map(|(site, refusal)| (site, Verdict::Known(refusal))).collect();
    // A job that waits in one site's queue can still move to another.
    if job.role == Role::Single && !job.is_running() && !job.cancelled {
        verdicts.extend(state.jobs.verdicts_elsewhere(&mut state.base, job));
    }
    verdicts
}

/// Finds what could be booked for a request. The reply is the id that [`Output::Availability`] will carry.
#[derive(Clone, Debug)]
pub struct DryRun(pub Request);

route! { DryRun => Result<JobId, Rejection>, |DryRun(request), state| {
    let (coallocations, mut with) = booking(state);
    coallocations.begin_dry_run(&mut with, request)
} }

/// Makes a reservation longer or smaller. [`Output::Booked`] tells how it went.
#[derive(Clone, Debug)]
pub struct Resize(pub JobId, pub Resizing);

route! { Resize => Result<(), Refusal>, |Resize(id, resizing), state| {
    let (coallocations, mut with) = booking(state);
    coallocations.resize(&mut with, id, resizing)
} }

/// Signs a sublease of a part of a reservation.
#[derive(Clone, Debug)]
pub struct SignSublease(pub JobId, pub Sublet);

route! { SignSublease => Result<Signed<Sublease>, Refusal>, |SignSublease(id, sublet), state| {
    sign_sublease(&mut state.base, &state.jobs, id, &sublet)
} }

/// Keeps a sublease of this reservation from being taken up. With `ends_sublet`, what has been taken up is cancelled too.
#[derive(Clone, Debug)]
pub struct RevokeSublease {
    pub reservation: JobId,
    pub sublease: Signed<Sublease>,
    pub ends_sublet: bool,
}

route! { RevokeSublease => (), |RevokeSublease { reservation, sublease, ends_sublet }, State { base, provider, .. }| {
    base.contracts.note_sublease(&mut base.cx, reservation, sublease.clone(), true);
    for id in base.contracts.sublets_under(&sublease).filter(|_| ends_sublet).collect::<Vec<_>>() {
        provider.end_sublet(base, id);
    }
} }

route! { Invite => Signed<Invitation>, |invite, State { base, .. }| {
    base.agreements.invite(&mut base.cx, invite)
} }

#[derive(Clone, Debug)]
pub struct RevokeInvitation(pub Signed<Invitation>);

route! { RevokeInvitation => (), |RevokeInvitation(invitation), State { base, .. }| {
    base.agreements.revoke_invitation(&mut base.cx, invitation)
} }

/// Starts to take up an invitation. [`Output::Joined`] tells how that ends.
#[derive(Clone, Debug)]
pub struct Join(pub Signed<Invitation>);

route! { Join => Result<(), Refusal>, |Join(invitation), State { base, .. }| {
    base.agreements.join(&mut base.cx, &base.peers, invitation)
} }

/// Offers a new agreement to a member of the federation.
#[derive(Clone, Debug)]
pub struct Propose {
    pub site: SiteId,
    pub deal: Deal,
    pub note: String,
}

route! { Propose => Result<OfferId, Refusal>, |Propose { site, deal, note }, State { base, .. }| {
    base.agreements.propose(&mut base.cx, &mut base.peers, site, deal, note)
} }

/// Answers an offer with other terms, or offers to amend or renew an agreement.
#[derive(Clone, Debug)]
pub struct Counter {
    pub offer: OfferId,
    pub deal: Deal,
    pub note: String,
}

route! { Counter => Result<OfferId, Refusal>, |Counter { offer, deal, note }, State { base, .. }| {
    base.agreements.counter(&mut base.cx, &base.peers, offer, deal, note)
} }

#[derive(Clone, Debug)]
pub struct Accept(pub OfferId);

route! { Accept => Result<(), Refusal>, |Accept(offer), State { base, .. }| {
    base.agreements.accept(&mut base.cx, &base.peers, offer)
} }

/// Rejects another site's offer, or withdraws this site's own.
#[derive(Clone, Debug)]
pub struct Reject(pub OfferId, pub Refusal);

route! { Reject => Result<(), Refusal>, |Reject(offer, refusal), State { base, .. }| {
    base.agreements.reject(&mut base.cx, &base.peers, offer, refusal)
} }

/// Ends every version of an agreement.
#[derive(Clone, Debug)]
pub struct End {
    pub agreement: OfferId,
    /// Whether the guests under the agreement get only its notice, instead of their full time.
    pub evicts: bool,
    pub reason: String,
}

route! { End => Result<(), Refusal>, |end, state| end_agreement(state, end) }

fn end_agreement(state: &mut State, End { agreement, evicts, reason }: End) -> Result<(), Refusal> {
    let base = &mut state.base;
    let (ended, me) =
        (base.agreements.end(&mut base.cx, &base.peers, agreement, evicts, reason)?, base.cx.me);
    let is_evicted = |entry: &&Entry| {
        let offer = base.agreements.offer_of(&entry.contract.proposal);
        evicts && offer.is_some_and(|offer| (offer.other(me), offer.series) == ended)
    };
    let evicted: Vec<_> =
        base.contracts.unended().filter(is_evicted).map(|entry| entry.contract.id()).collect();
    hand_out_facts(state);
    let State { base, consumer, provider, .. } = state;
    // Jobs that only pass through hold no machine here, and are left alone.
    for id in evicted {
        let Entry { contract, wish, .. } = base.contracts.entry(id);
        if contract.receipt.is_none() && contract.proposal.host() == me {
            provider.evict(base, id);
        } else if consumer.is_attempt(id) && *wish == Wish::Run {
            consumer.wish(base, id, Wish::Withdraw);
        }
    }
    Ok(())
}

/// Asks a partner to endorse the balance, counting `paid` as a payment from that partner. The reply is the number that
/// [`Output::Answered`] will carry, and the statement's id.
#[derive(Clone, Debug)]
pub struct StateBalance {
    pub partner: SiteId,
    pub paid: u64,
}

route! { StateBalance => Result<(u64, Hash), Refusal>, |StateBalance { partner, paid }, State { base, .. }| {
    base.check_reachable(partner)?;
    base.accounts.state_balance(&mut base.cx, &base.agreements, &base.contracts, partner, paid)
} }

/// Makes a VO that this site keeps, with the user as its manager and member.
#[derive(Clone)]
pub struct CreateVo {
    pub name: Name,
    pub user: String,
    pub secret: [u8; 32],
}

/// The key is left out, so that a log of commands cannot hold it.
impl std::fmt::Debug for CreateVo {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        to.debug_struct("CreateVo")
            .field("name", &self.name)
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}

route! { CreateVo => Result<VoId, Refusal>, |CreateVo { name, user, secret }, state| {
    let (vos, mut with) = governing(state);
    vos.create(&mut with, name, user, secret)
} }

/// Changes a VO. The reply is `None` if the change is made. Otherwise the VO's keeper has been asked, and the reply is the
/// site and the number that [`Output::Answered`] will carry.
#[derive(Clone, Debug)]
pub struct Govern {
    pub who: Governor,
    pub vo: VoId,
    /// They are all made in one version of the charter, or none is.
    pub edits: Vec<Edit>,
}

route! { Govern => Result<Option<(SiteId, u64)>, Refusal>, |Govern { who, vo, edits }, state| {
    let (vos, mut with) = governing(state);
    vos.govern(&mut with, who, vo, edits)
} }

/// Stops vouching for a VO, or with `false` lets its charter decide again.
#[derive(Clone, Debug)]
pub struct SetLeft(pub VoId, pub bool);

route! { SetLeft => Result<(), Refusal>, |SetLeft(vo, has_left), State { base, .. }| {
    base.vos.set_left(&mut base.cx, vo, has_left)
} }

// The caller must have made sure that the user manages the VO.
route! { Plea => Result<(), Refusal>, |plea, State { base, .. }| {
    base.agreements.plead(&mut base.cx, &mut base.peers, plea)
} }

/// Makes an offer of a manager's request.
#[derive(Clone, Debug)]
pub struct TakeUpPlea {
    pub plea: Hash,
    pub deal: Deal,
    pub note: String,
}

route! { TakeUpPlea => Result<OfferId, Refusal>, |TakeUpPlea { plea, deal, note }, State { base, .. }| {
    base.agreements.take_up_plea(&mut base.cx, &mut base.peers, plea, deal, note)
} }

#[derive(Clone, Debug)]
pub struct RejectPlea(pub Hash, pub String);

route! { RejectPlea => Result<(), Refusal>, |RejectPlea(plea, reason), State { base, .. }| {
    base.agreements.reject_plea(&mut base.cx, plea, reason)
} }

route! { Drain => Result<(), Refusal>, |drain, state| {
    plan_around(state, |base| base.capacity.drain(&mut base.cx, drain))
} }

/// Lifts the drains of one pool, or if none is given every drain.
#[derive(Clone, Debug, Default)]
pub struct Resume {
    pub pool: Option<Name>,
    /// Whether it takes back the maintenance that lies ahead, in place of ending what is in force.
    pub planned: bool,
    /// Takes back only the maintenance that begins then.
    pub from: Option<Time>,
}

route! { Resume => (), |Resume { pool, planned, from }, state| {
    plan_around(state, |base| base.capacity.resume(&mut base.cx, pool.as_ref(), planned, from))
} }

/// Changes the drains. If that changes the maintenance, all that has not started is planned anew, and partners are told.
fn plan_around<T>(state: &mut State, change: impl FnOnce(&mut Base) -> T) -> T {
    let planned =
        |state: &State| Vec::from_iter(state.drains().iter().filter(|drain| drain.window.is_some()).cloned());
    let (before, result) = (planned(state), change(&mut state.base));
    if planned(state) != before {
        put_in_force(state, state.base.cx.config.clone());
    }
    result
}

/// Gives up waiting for a partner to settle its contracts. The reply is the number of contracts that stay open.
#[derive(Clone, Debug)]
pub struct WriteOffPartner(pub SiteId);

route! { WriteOffPartner => Result<usize, Refusal>, |WriteOffPartner(partner), state| write_off(state, partner) }

/// Ends a guest for this reason. If the guest has already ended, deletes its results instead.
#[derive(Clone, Debug)]
pub struct TurnOut(pub ContractId, pub String);

route! { TurnOut => (), |TurnOut(id, reason), state| state.provider.turn_out(&mut state.base, id, &reason) }

/// Tries a held-back cluster's teardown again, or takes the admin's word that its nodes are clean.
#[derive(Clone, Debug)]
pub struct ReleaseCluster {
    pub id: ReservationId,
    pub is_clean: bool,
}

route! { ReleaseCluster => Result<(), Refusal>, |ReleaseCluster { id, is_clean }, state| {
    state.provider.release_cluster(&mut state.base, id, is_clean)
} }

/// Puts a new config in force.
#[derive(Clone, Debug)]
pub struct Reload(pub SiteConfig);

route! { Reload => (), |Reload(config), state| put_in_force(state, config) }

/// Makes every link due for a probe, as far as the budget allows.
#[derive(Clone, Debug)]
pub struct ProbeLinks;

route! { ProbeLinks => (), |_, State { base, links, .. }| links.probe_all(&mut base.cx, &base.agreements) }

/// Decides how many bytes to serve to a partner whose probe asks for this many.
#[derive(Clone, Debug)]
pub struct ServeProbe(pub SiteId, pub u64);

route! { ServeProbe => Option<u64>, |ServeProbe(site, bytes), State { base, links, .. }| {
    links.serve_probe(&base.cx, &base.agreements, site, bytes)
} }

/// Notes that contracts are safely elsewhere. The driver then deletes them.
#[derive(Clone, Debug)]
pub struct NoteArchived(pub Archived);

route! { NoteArchived => (), |NoteArchived(archived), State { base, .. }| {
    base.accounts.note_archived(&mut base.cx, archived)
} }

/// Takes in contracts from an archive, which a partner can no longer send from its store. Only settled contracts between
/// this site and another site are taken. The reply says how many were new.
#[derive(Clone, Debug)]
pub struct Import(pub Vec<Evidence>);

route! { Import => Result<u64, Dropped>, |Import(mut contracts), state| {
    let me = state.id();
    contracts.retain(|Evidence { contract, .. }| {
        contract.received.is_some() && (contract.consumer() == me) != (contract.provider() == me)
    });
    take_all_back(state, contracts)
} }
