//! Every route, and who may use it. The OpenAPI document follows from this table and the handlers' types.

use std::sync::Arc;

use aide::axum::ApiRouter;
use aide::axum::routing::{get_with, post_with};
use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state, map_response};

use super::{
    Failure, access, agreements, arrays, audit, availability, cache, calendar, clusters, contracts,
    dashboard, error, events, guests, health, invitations, jobs, ledger, looks, maintenance, metrics,
    modules, network, openapi, output, personal, report, requests, reservations, sessions, site, stdin,
    subleases, tes, tokens, usage, vos,
};
use crate::daemon::Daemon;

pub(super) type Routes = ApiRouter<Arc<Daemon>>;

macro_rules! routes {
    ($role:literal: $($method:ident $path:literal $handler:path, $summary:literal;)*) => {
        Routes::new()$(.api_route($path, routes!(@$method)($handler, |it| it.summary($summary).tag($role))))*
    };
    (@GET) => { get_with };
    (@POST) => { post_with };
}

fn for_anyone() -> Routes {
    routes! { "anyone":
        GET "/healthz" health::health, "Whether the daemon works";
        GET "/readyz" health::readiness, "Whether it can also take and start jobs";
    }
}

fn for_users() -> Routes {
    routes! { "users":
        GET "/v1/openapi.json" openapi::show, "This document";
        GET "/v1/status" site::status, "The site, its pools, and what needs an admin";
        POST "/v1/amendments" vos::changes::amend, "Change a VO, as its manager";
        POST "/v1/amendment-batches" vos::changes::amend_all, "Make several changes to a VO in one version of its charter";
        POST "/v1/vo-files" vos::file::apply, "Make a VO match a file, or list what that would change";
        POST "/v1/vos/{vo}/requests" agreements::requests::make, "Ask a site for resources, as the VO's manager";
        GET "/v1/submitting" personal::submitting, "The site's backend and input limit, and whether it can act as you";
        POST "/v1/inputs" jobs::upload, "Upload a tar archive, to submit within 15 minutes";
        POST "/v1/trees" cache::upload, "Upload a folder's manifest and chunks, to submit within 15 minutes";
        POST "/v1/trees/{id}/renew" cache::renew, "Keep a tree of yours for another 15 minutes, in place of an upload";
        GET "/v1/modules" modules::list, "The modules that this site's pools and those of its partners share";
        GET "/v1/cache" cache::show, "The trees that the site keeps for you, or to an admin for all";
        POST "/v1/cache/trim" cache::trim, "Remove those that no job needs, the least recently used first";
        POST "/v1/explain" requests::dry_run, "Where a job would fit; nothing is submitted";
        GET "/v1/jobs" jobs::list, "A page of your jobs, with one item for each array";
        POST "/v1/jobs" requests::submit, "Submit a job or an array";
        POST "/v1/job-batches" requests::submit_batch, "Submit up to 256 jobs, until the first that fails";
        GET "/v1/arrays/{id}" arrays::show, "Your array with that number, or null";
        GET "/v1/jobs/{id}" jobs::show, "A job, at once or when it is over";
        GET "/v1/jobs/{id}/tasks" arrays::tasks, "A page of an array's tasks";
        GET "/v1/jobs/{id}/deliveries" jobs::deliveries, "Where its job file wants its results";
        GET "/v1/jobs/{id}/folder" personal::folder, "Its submit folder as it was, and its log files";
        GET "/v1/jobs/{id}/explain" requests::explain, "Why it waits, site by site; empty once it is over";
        POST "/v1/jobs/{id}/cancel" jobs::cancel, "Cancel a job";
        POST "/v1/jobs/{id}/delete" jobs::delete, "Delete the results that the site keeps of a job that is over";
        POST "/v1/jobs/{id}/hold" jobs::hold, "Keep a job from starting";
        POST "/v1/jobs/{id}/release" jobs::release, "Let a held job start";
        POST "/v1/jobs/{id}/retry" jobs::retry, "Run a job or an array that is over again, once you have kept what it has left";
        POST "/v1/jobs/{id}/stdin" stdin::append, "Add up to 1M to its standard input; an empty body ends it";
        GET "/v1/jobs/{id}/files/{part}" output::read, "Its stdout, its stderr, or its outputs as a tar archive";
        GET "/v1/jobs/{id}/entries" looks::list, "A page of the entries of a folder, while the job runs";
        GET "/v1/jobs/{id}/content" looks::read, "A piece of one of its files, while it runs";
        POST "/v1/availability" availability::show, "When and where a reservation would fit; nothing is held";
        GET "/v1/reservations" reservations::list, "A page of your reservations";
        POST "/v1/reservations" reservations::reserve, "Reserve; answers once all parts are confirmed";
        GET "/v1/reservations/{id}" reservations::show, "A reservation";
        POST "/v1/reservations/{id}/extend" reservations::extend, "Make it longer";
        POST "/v1/reservations/{id}/shrink" reservations::shrink, "Make it shorter or smaller";
        POST "/v1/reservations/{id}/cancel" reservations::cancel, "Cancel it";
        POST "/v1/reservations/{id}/subleases" subleases::sign, "Sublet a part of it to a partner";
        POST "/v1/reservations/{id}/revocations" subleases::revoke, "Revoke one of its subleases, or all";
        GET "/v1/contracts" contracts::list, "A page of your contracts";
        GET "/v1/contracts/{id}" contracts::show, "A contract, by its id or its job's";
        GET "/v1/contracts/{id}/export" contracts::export, "It as a file that can be verified offline";
        GET "/v1/usage/jobs" usage::jobs, "A page of accounting records of your jobs";
        GET "/v1/tokens" tokens::list, "Your site tokens";
        POST "/v1/tokens" tokens::create, "Make a site token; only as a Unix user, on the socket";
        POST "/v1/tokens/{id}/revoke" tokens::revoke, "Revoke a site token";
    }
}

/// An issuer's token needs the right to read for these.
fn for_readers() -> Routes {
    routes! { "users":
        GET "/metrics" metrics::show, "Metrics for Prometheus";
        GET "/v1/events" events::stream, "Changes as they happen, as server-sent events";
        GET "/v1/peers" site::peers, "The members and former partners";
        GET "/v1/calendar" calendar::show, "The CPUs that are booked in each pool over time";
        GET "/v1/network" network::show, "The forecasts for each way of each link";
        GET "/v1/agreements" agreements::list, "Agreements, and the last offer of each negotiation";
        GET "/v1/agreements/{id}" agreements::show, "One with its history, by id or by the partner's name";
        GET "/v1/vos" vos::list, "The VOs that the site knows";
        GET "/v1/vos/{vo}" vos::show, "One VO with its groups and people";
        GET "/v1/vos/{vo}/file" vos::file::export, "The VO as a file has it";
        GET "/v1/vos/{vo}/usage" vos::usage::sums, "What its jobs have used, over all its home sites";
        GET "/v1/quotas" vos::quotas::list, "Each group's quota, usage and allowances";
        GET "/v1/usage" usage::sums, "What has run, by period, partner, VO and direction";
        GET "/v1/report" report::show, "A month's utilisation, hours lent and borrowed, waiting saved, and balances";
        GET "/v1/ledger/balances" ledger::balances, "Who owes whom";
        POST "/v1/sign-in-links" sessions::link, "Make a link that signs in to the dashboard once";
    }
}

fn for_admins() -> Routes {
    routes! { "admins":
        POST "/v1/invitations" invitations::invite, "Make a single-use invitation";
        GET "/v1/invitations" invitations::list, "Those that can still be used";
        POST "/v1/invitations/{id}/revoke" invitations::revoke, "Make one unusable";
        GET "/v1/guests" guests::list, "Other sites' jobs and reservations that run or are booked here";
        POST "/v1/guests/{id}/cancel" guests::cancel, "End one, with a reason for its user";
        POST "/v1/join" invitations::join, "Take up an invitation; answers once both sites have signed";
        POST "/v1/agreements" agreements::propose, "Offer an agreement to a member";
        POST "/v1/agreements/{id}/counter" agreements::counter, "Answer an offer with other terms";
        POST "/v1/agreements/{id}/amend" agreements::amend, "Offer to change an agreement";
        POST "/v1/agreements/{id}/renew" agreements::renew, "Offer another term";
        POST "/v1/agreements/{id}/accept" agreements::accept, "Sign an offer";
        POST "/v1/agreements/{id}/reject" agreements::reject, "Turn down or withdraw an offer";
        POST "/v1/agreements/{id}/end" agreements::end, "End an agreement";
        GET "/v1/clusters" clusters::list, "The reservations on this site's nodes";
        POST "/v1/clusters/{id}/release" clusters::release, "Free held-back nodes; null once they are";
        POST "/v1/network/probe" network::probe, "Probe each link";
        POST "/v1/trials" super::trials::run, "Run a trial job in each pool of the batch system";
        POST "/v1/drain" site::drain, "Start nothing new at the site or in a pool";
        POST "/v1/resume" site::resume, "Undo that";
        POST "/v1/ledger/statements" ledger::state, "Sign a statement of the balance with a partner";
        POST "/v1/ledger/write-offs" ledger::write_off, "Stop waiting for a partner that is gone to settle its contracts";
        GET "/v1/ledger/compare/{site}" ledger::compare, "Compare the ledger with a partner's";
        GET "/v1/ledger/export" ledger::export, "The whole ledger, sealed";
        GET "/v1/store/backup" maintenance::backup, "A backup of the store";
        GET "/v1/store/check" maintenance::check, "Read the whole store against its checksum";
        POST "/v1/store/archive" maintenance::archive, "Move old, settled contracts into a file";
        POST "/v1/store/import" maintenance::import, "Take this site's settled contracts from a ledger file";
        POST "/v1/restart" maintenance::restart, "Start the daemon anew; the status's `started` then changes";
        POST "/v1/vos" vos::create, "Make a VO";
        POST "/v1/vos/{vo}/leave" vos::leave, "Stop vouching for a VO";
        POST "/v1/vos/{vo}/rejoin" vos::rejoin, "Let its managers make this site a vouching site again";
        GET "/v1/policy" site::policy, "The config in force";
        POST "/v1/policy/reload" site::reload, "Put site.toml in force";
        GET "/v1/audit" audit::list, "A page of the audit log";
    }
}

/// These are the standard's routes, and have an OpenAPI document of their own.
pub(super) fn for_tes() -> Routes {
    routes! { "users":
        GET "/ga4gh/tes/v1/service-info" tes::service_info, "The site, its storage and its backend parameters";
        GET "/ga4gh/tes/v1/tasks" tes::list, "A page of your tasks";
        POST "/ga4gh/tes/v1/tasks" tes::create, "Create a task";
        GET "/ga4gh/tes/v1/tasks/{id}" tes::show, "A task";
        POST "/ga4gh/tes/v1/tasks/{id}" tes::cancel, "Cancel a task";
        GET "/ga4gh/tes/v1/openapi.json" openapi::show_tes, "This document";
    }
}

pub(super) fn documented() -> Routes {
    for_anyone().merge(for_users()).merge(for_readers()).merge(for_admins())
}

pub(super) fn router(daemon: &Arc<Daemon>) -> Router {
    let for_admins = Router::from(for_admins()).merge(dashboard::for_admins());
    let for_readers = Router::from(for_readers()).merge(dashboard::for_users());
    let router = Router::from(for_users().merge(for_tes()))
        .merge(for_readers.route_layer(from_fn(access::readers_only)))
        .merge(for_admins.route_layer(from_fn(access::admins_only)))
        .fallback(async || Failure::missing("there is no such route; /v1/openapi.json lists them"))
        .layer(from_fn_with_state(daemon.clone(), access::identify))
        .merge(for_anyone())
        .merge(dashboard::for_anyone())
        .layer(map_response(error::in_one_shape))
        .with_state(daemon.clone());
    aide::generate::reset_context();
    router
}
