//! Records of every kind, with every variant of every stored enum. Neighbouring fields differ, so that a swap shows.

use std::sync::Arc;

use intertie_core::{Delivery, Saving, Subleased, WriteOff, *};
use intertie_policy::{Claim, Demand, Phase, Slot, Spread, Traits};
use intertie_protocol::*;
use intertie_slurm_syntax::series::{Series, Streams};
use serde::de::DeserializeOwned;

/// The bytes of one of the protocol's golden vectors.
fn bytes(name: &str) -> Vec<u8> {
    let vectors = include_str!("../../../../../protocol/tests/vectors.txt");
    let digits = vectors.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    hex::decode(digits.unwrap().trim()).unwrap()
}

fn vector<T: DeserializeOwned>(name: &str) -> T {
    codec::decode(&bytes(name)).unwrap()
}

fn signed<T: Document>() -> Signed<T> {
    Signed::from_bytes(bytes(T::TAG)).unwrap()
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

const SITE: SiteId = SiteId([1; 32]);
const VO: VoId = VoId([2; 32]);
const HASH: Hash = Hash([3; 32]);
const AMOUNT: Amount = Amount { cpus: 4, memory: 5, gpus: 6 };

fn request() -> Request {
    let spread = Spread { most_nodes: 7, grain: 8, exact: true, each: AMOUNT, is_whole: false };
    let demand = Demand { cpus: 9, nodes: 10, memory: Some(11), gpus: 12, spread };
    let delivery = |from| Delivery { from, to: "to".into(), append: true, overwrite: false };
    Request {
        user: "ada".into(),
        by_token: true,
        name: Some("name".into()),
        traits: Traits { attributes: vec![vec![name("nvme")]], speeds: vec![(13, 14)], firm: true },
        at: Some(SITE),
        transit: true,
        top_price: Some(15),
        inputs: Some(Blob { hash: HASH, size: 16 }),
        deliveries: [Origin::Stdout, Origin::Stderr, Origin::Output("out".into())].map(delivery).into(),
        ..Request::simple(VO, "/atlas".into(), demand, Span(17))
    }
}

fn job(number: u8, state: JobState, role: Role) -> Job {
    let outcome = Some(signed::<Receipt>().outcome.clone());
    let (site, provider, started) = (SITE, SiteId([18; 32]), Some(Time(19)));
    Job {
        id: JobId([number; 32]),
        order: number.into(),
        submitted: Time(20),
        request: request(),
        task: vector("Task"),
        state,
        wait_until: Time(21),
        cancelled: true,
        attempt: Some(Attempt { number: 22, contract: HASH, site, provider, started, outcome }),
        setbacks: 23,
        note: "note".into(),
        role,
        is_doubted: false,
        is_held: false,
        batch_id: None,
        is_left_in_slurm: false,
        last_words: String::new(),
        grouping: Grouping::Alone,
        unmet: vec![],
        lacks_results: false,
        evictions: 0,
        is_resuming: false,
        own_inputs: request().inputs,
    }
}

/// A reservation whose parts have every state and every ending.
fn whole() -> Job {
    use Ending::*;
    use JobState as State;
    let ends = [State::Done, State::Failed, State::Cancelled, State::Lost, State::Partial];
    let states = [State::Waiting, State::Placed].into_iter().chain(ends.map(|end| end(Time(24))));
    let endings = [NotStarted, Exited(1), Signalled(2), TimedOut, OutOfMemory, OutputLimit, Cancelled];
    let portion = |(state, ending)| SubJob {
        job: JobId([25; 32]),
        contract: HASH,
        site: SITE,
        pool: name("main"),
        shape: Shape { nodes: 26, each: AMOUNT },
        start: Time(27),
        end: Time(28),
        price: 29,
        amends: Some(JobId([30; 32])),
        state,
        started: Some(Time(31)),
        ending: Some(ending),
        note: "part".into(),
    };
    let endings = endings.into_iter().chain([Preempted, Lost, Elapsed, Amended]);
    let parts = states.cycle().zip(endings).map(portion).collect();
    let whole = Coallocation { parts, confirm_by: Some(Time(32)), is_called_off: true, finish: Time(33) };
    let mut job = job(3, State::Placed, Role::Coallocation(whole.into()));
    let (profile, sublease) = (Some(name("vlan")), Some(signed()));
    job.request.coallocation = Some(Box::new(CoallocationSpec {
        is_split: true,
        parts: vec![(job.request.demand, Some(SITE))],
        least_cpus: Some(34),
        exchange: 35,
        within: Some(JobId([36; 32])),
        is_elastic: false,
        reserve: Some(Reserve { from: Time(37), by: Time(38), profile, is_shared: true, sublease }),
    }));
    job
}

fn slot(start: u64) -> Slot {
    Slot { start: Time(start), end: Time(start + 1), nodes: vec![0, 2] }
}

fn entry(wish: Wish) -> Entry {
    let contract = Contract {
        onward: vec![Leg { proposal: signed(), grant: signed() }],
        permit: Some(signed()),
        receipt: Some(signed()),
        received: Some(signed()),
        ..Contract::new(signed(), signed())
    };
    Entry {
        contract: if wish == Wish::Reclaim { contract } else { Contract::new(signed(), signed()) },
        wish,
        task: Some(vector("Task")),
        slot: Some(slot(40)),
        booked: Some(slot(42)),
        reclaim_at: Some(Time(44)),
        upstream: Some(HASH),
        is_doubted: true,
        is_written_off: false,
        dismissal: None,
    }
}

fn tenancies() -> impl Iterator<Item = HostedReservation> {
    use Stage::*;
    let assigned = |phase| Assigned {
        claim: Claim { resource: name("vlan"), phase, count: 45, units: vec![46..47, 48..49] },
        values: vec!["100".into()],
        prefix: Some(24),
    };
    let (setup, teardown) = (vec![vec!["up".into()]], vec![vec!["down".into()]]);
    let mut cluster = Some(Cluster {
        profile: name("private"),
        hooks: Hooks { setup, teardown, netns: true, scratch: Some("/scratch".into()) },
        setup: Time(50)..Time(51),
        teardown: Span(52),
        assigned: [Phase::Setup, Phase::Run, Phase::Teardown, Phase::Always].map(assigned).into(),
    });
    let closing = Closing { ending: Ending::Elapsed, note: "over".into(), has_begun: true };
    let stages = [Granted, Booked, SettingUp, Ready, Open, closing, TearingDown(Time(53))];
    (0..).zip(stages.into_iter().chain([HeldBack("why".into()), Over])).map(move |(number, stage)| {
        HostedReservation {
            id: Hash([number; 32]),
            proposal: signed(),
            next: (number == 0).then(signed),
            slot: slot(54),
            after: Span(56),
            depth: 57,
            stage,
            opened: Some(Time(58)),
            cluster: cluster.take(),
        }
    })
}

/// The records that format 1 could hold. What `tests/format-1/records.txt` holds must upgrade to these.
pub(super) fn of_format_1() -> Vec<Record> {
    let Message::Standing { about, .. } = vector("Message.Standing") else { unreachable!() };
    assert!(!about.rules.is_empty() && !about.reach.is_empty());
    let totals = |n| Totals { contracts: n, cpu_ms: n + 1, gpu_ms: n + 2, cost: n + 3, digest: [59; 32] };
    let (partner, lent, borrowed) = (SITE, totals(60), totals(64));
    let drawn = vec![(HASH, Drawn { since: Time(68), cpu_ms: 69, gpu_ms: 70 })];
    let (heard, addresses) = ([SITE].into(), vec!["south.example:7401".into()]);
    let mut records = vec![
        Record::Card(signed()),
        Record::Peer(Peer { certificates: vec![signed()], about }),
        Record::Invitation(Issued { invitation: signed(), used_by: Some(SITE) }),
        Record::Job(job(1, JobState::Waiting, Role::Single)),
        Record::Job(job(2, JobState::Done(Time(71)), Role::SubJob(JobId([3; 32])))),
        Record::Job(whole()),
        Record::Charter(signed()),
        Record::Edition(signed()),
        Record::Secret(VO, [72; 32]),
        Record::Release(signed()),
        Record::Spent(Spent {
            vo: VO,
            group: "/atlas".into(),
            hour: Time(73),
            time: Tally([1, 2, 3, 4, 5, 6]),
        }),
        Record::Listing(SITE, Some(Listing { certificate: signed(), card: signed() })),
        Record::Certificate(signed()),
        Record::Account(intertie_core::PartnerBalance { partner, lent, borrowed, drawn, last: Some(HASH) }),
        Record::Drains(vec![Drain { pool: Some(name("main")), guests_only: true, window: None }]),
        Record::ByRule(HASH),
        Record::Recovery(Recovery { is_due: true, since: Time(74), heard, revoked: 75, addresses }),
        Record::Archived(Archived { partner, before: Time(76), lapsed: Time(77), lent, borrowed }),
    ];
    let papers = ["Offer", "Agreement", "Decline", "Termination", "Settlement"];
    records.extend(papers.map(|kind| Record::Paper(vector(&format!("Paper.{kind}")))));
    records.extend([Wish::Run, Wish::Withdraw, Wish::Cancel, Wish::Reclaim].map(entry).map(Record::Entry));
    records.extend(tenancies().map(Record::Reservation));
    records
}

/// Returns the records of format 1, and further records in which everything that format 2 has added is set.
pub(crate) fn of_format_2() -> Vec<Record> {
    let extras = ["Folder", "Links", "Patterns", "Stdin", "Signal", "Variable", "With"];
    let extras = extras.map(|kind| vector(&format!("Extra.{kind}"))).into();
    let task = Arc::new(Task { extras, ..vector("Task") });
    let bound = |(number, binding)| {
        let personal = Personal {
            uid: Some(1000),
            mandate: Some(Hash([80; 32])),
            binding,
            is_delivered: true,
            script: Some(Hash([81; 32])),
            batch_options: vec!["--account=physics".into()],
            slurm_id: Some(intertie_core::SlurmId { job: 85, index: Some(86) }),
            after: intertie_core::After {
                scripts: vec![intertie_core::SlurmId { job: 87, index: None }],
                is_any: true,
            },
        };
        let request = Request {
            is_isolated: true,
            features: intertie_protocol::Extra::features(&task.extras),
            number: Some(123_456_789),
            begin: Some(Time(82)),
            hold: true,
            personal: Some(personal.into()),
            trees: vec![intertie_protocol::Blob { hash: Hash([0x74; 32]), size: 88 }],
            input_tree: Some(intertie_protocol::InputTree {
                tree: intertie_protocol::Blob { hash: Hash([0x69; 32]), size: 89 },
                is_shared: true,
            }),
            modules: vec!["gcc/12".into()],
            has_outbound: true,
            ..request()
        };
        let (task, last_words) = (task.clone(), "no such file".into());
        let plain = job(number, JobState::Failed(Time(83)), Role::Single);
        Record::Job(Job {
            request,
            task,
            is_held: true,
            batch_id: Some(84),
            is_left_in_slurm: true,
            last_words,
            ..plain
        })
    };
    let Message::Features(features) = vector("Message.Features") else { unreachable!() };
    let mut records = of_format_1();
    records.extend([(4, Binding::Portable), (5, Binding::Home), (6, Binding::Slurm)].map(bound));
    records.push(Record::Entry(Entry {
        task: Some(task),
        dismissal: Some("why".into()),
        is_written_off: true,
        ..entry(Wish::Run)
    }));
    records.push(Record::Features(features));
    records.push(Record::PeopleKey(intertie_protocol::VoId([88; 32]), [89; 32]));
    records.extend(groupings().into_iter().zip(7..).map(grouped));
    records.push(Record::Lines(Lines {
        array: JobId([90; 32]),
        first: 128,
        lines: vec!["one".into(), "two".into()],
    }));
    records.extend([
        Record::Drains(vec![Drain { pool: None, guests_only: false, window: Some(Time(112)..Time(113)) }]),
        Record::Saving(Saving {
            hour: Time(114),
            opened: Time(115),
            jobs: 116,
            saved: Span(117),
            unplanned: 118,
            impossible: 119,
        }),
        Record::WriteOff(WriteOff {
            partner: SITE,
            since: Time(120),
            contracts: Some(vec![HASH]),
            cost: 121,
        }),
        Record::Subleased(Subleased {
            sublease: signed(),
            reservation: JobId([122; 32]),
            is_revoked: true,
            is_over: false,
        }),
        Record::Stance(intertie_core::Stance {
            vo: VO,
            promised: Time(123),
            has_left: true,
            former_homes: vec![(SiteId([124; 32]), Time(125))],
        }),
        Record::TasksRun(HASH, 126),
        Record::Plea(HASH, Some(vector("Plea"))),
    ]);
    records
}

fn groupings() -> [Grouping; 3] {
    let (array, text) = (JobId([90; 32]), |text: &str| Some(text.to_owned()));
    let indices = vec![(1, 91, 2), (200, 201, 1)].try_into().ok();
    let spec = ArraySpec {
        series: Series { name: "sweep".into(), user: "ada".into(), first: 920_000_000, indices },
        at_once: Some(93),
        streams: Some(Streams { input: text("in"), output: text("out"), error: text("err"), append: true }),
        chdir: text("folder"),
        has_lines: true,
    };
    let ended = TaskCounts { waiting: 1, running: 2, done: 3, failed: 4, cancelled: 5, lost: 6, partial: 7 };
    let whole = Array {
        spec,
        round: 94,
        kept_from: 95,
        unmade: vec![8..9, 10..12],
        ended,
        rest: Some((JobState::Cancelled(Time(96)), "rest".into())),
        started: Some(Time(97)),
        timed: (98, Span(99)),
        bundles: 100,
        is_unbundled: true,
        noted: 111,
        has_lost_for_good: false,
    };
    [
        Grouping::Array(whole.into()),
        Grouping::Task(TaskPlace { array, position: 101, index: 102, round: 103, is_bundled: true }),
        Grouping::Bundle(
            Bundled { array, positions: vec![104, 105], cancelled: vec![106], is_closed: true }.into(),
        ),
    ]
}

/// A job of an array, with a dependency that has every kind of condition.
fn grouped((grouping, number): (Grouping, u8)) -> Record {
    use Condition::*;
    let of_parent = [Succeeded, Ended, Failed, Corresponding].map(|kind| kind(JobId([107; 32])));
    let conditions = [Started(JobId([108; 32]), Span(109)), Singleton].into_iter().chain(of_parent).collect();
    let mut job = Job {
        grouping,
        unmet: vec![Singleton],
        lacks_results: true,
        evictions: 127,
        is_resuming: true,
        ..job(number, JobState::Waiting, Role::Single)
    };
    job.request.dependency =
        Some(Dependency { conditions, is_any: true, sources: vec![JobId([110; 32])] }.into());
    Record::Job(job)
}
