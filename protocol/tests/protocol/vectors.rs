//! The golden bytes in `tests/vectors.txt`. Signed documents outlive releases, so a line never changes: a new
//! layout takes a new tag or wire version, and a new line.

use std::fmt::Debug;
use std::sync::Arc;

use intertie_protocol::codec::{self, Malformed};
use intertie_protocol::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sample::{self, NORTH, SOUND, SOUTH, START};

/// Decodes bytes, and tells whether they give the vector's value.
type Decode = Box<dyn Fn(&[u8]) -> Result<bool, Malformed>>;

pub(crate) struct Vector {
    pub(crate) name: String,
    pub(crate) bytes: Vec<u8>,
    pub(crate) decode: Decode,
}

fn value<T: Serialize + DeserializeOwned + PartialEq + 'static>(name: &str, value: T) -> Vector {
    let bytes = codec::encode(&value);
    Vector {
        name: name.into(),
        bytes,
        decode: Box::new(move |bytes| Ok(codec::decode::<T>(bytes)? == value)),
    }
}

/// Named by its type and variant, as `Message.Join`.
fn variant<T: Serialize + DeserializeOwned + PartialEq + Debug + 'static>(of: T) -> Vector {
    let kind = std::any::type_name::<T>().rsplit("::").next().unwrap();
    let variant: String = format!("{of:?}").chars().take_while(char::is_ascii_alphabetic).collect();
    value(&format!("{kind}.{variant}"), of)
}

/// Equality of signed documents compares only bytes, so this compares what is read from them.
fn document<T: Document + PartialEq + 'static>(signed: Signed<T>) -> Vector {
    let (name, bytes) = (T::TAG.into(), signed.bytes().to_vec());
    let header = |of: &Signed<T>| (of.id(), of.signer(), of.key_serial());
    let decode = move |bytes: &[u8]| {
        let read = Signed::<T>::from_bytes(bytes.to_vec())?;
        Ok(*read == *signed && header(&read) == header(&signed))
    };
    Vector { name, bytes, decode: Box::new(decode) }
}

fn release() -> Signed<Release> {
    let groups = vec![Usage { path: "/atlas".into(), used: Tally([6, 5, 4, 3, 2, 1]), waiting: 7 }];
    NORTH.key().sign(Release { vo: sample::OTHER_VO, version: 3, issued: START, groups })
}

fn governed() -> Charter {
    let mut charter = sample::charter();
    (charter.groups[0].floor, charter.groups[0].quota.period) = (Tally([1, 0, 0, 0, 2, 0]), Quota::MONTH);
    let heir = Heir { site: SOUTH.id(), after: Span::days(7), must_see: 2, is_dismissed: true };
    Charter { heir: Some(heir), handovers: 3, ..charter }
}

fn plea() -> Plea {
    Plea {
        home: NORTH.id(),
        host: SOUTH.id(),
        user: "ada".into(),
        vo_name: sample::name("atlas"),
        terms: Terms::lending(sample::amount(8, 16, 1), vec![sample::OTHER_VO]),
        expires: START + Span::days(90),
        note: "for spring".into(),
        issued: START,
        rejection: Some((SOUTH.id(), "busy".into())),
    }
}

fn revocation() -> Signed<Revocation> {
    RootKey::from_secret(&[0x69; 32]).sign(Revocation { serial: 1, issued: START })
}

fn decline() -> Signed<Decline> {
    let refusal = Refusal::never(RuleName::OfferRejected, "too dear");
    SOUTH.key().sign(Decline { partner: NORTH.id(), offer: Hash([0x63; 32]), issued: START, refusal })
}

fn termination() -> Signed<Termination> {
    let (series, reason) = (Hash([0x61; 32]), "closing".into());
    SOUTH.key().sign(Termination { partner: NORTH.id(), series, issued: START, evicts: true, reason })
}

fn settlement() -> Settlement {
    let (lent, borrowed) = (Totals::default(), Totals::of(&SOUND.evidence().contract));
    let statement =
        Statement { partner: SOUTH.id(), issued: START, lent, borrowed, paid: 1000, balance: -55_000 };
    let statement = NORTH.key().sign(statement);
    Settlement { endorsement: SOUTH.key().sign(Endorsement { statement: statement.id() }), statement }
}

fn reach() -> Reach {
    let Invitation { give: terms, expires, .. } = sample::invitation();
    let range = (Rates::default(), Rates { cpu_hour: 5, gpu_hour: 6 });
    Reach {
        via: vec![(SOUTH.id(), sample::name("south"))],
        card: sample::card(),
        rules: vec![],
        terms,
        range,
        expires,
    }
}

/// No sound one has all of these.
fn appointment(whole: &Signed<Proposal>) -> Appointment {
    Appointment {
        within: Some(whole.id()),
        sublease: Some(NORTH.key().sign(sample::sublease(whole))),
        amends: Some(Amendment {
            first: Hash([0x67; 32]),
            last: Hash([0x68; 32]),
            longer_by: Span::hours(1),
        }),
        profile: Some(sample::name("private")),
        charges: Charges { fee: 5, rates: Rates { cpu_hour: 6, gpu_hour: 7 } },
    }
}

fn documents() -> Vec<Vector> {
    let Evidence { charter, agreement, contract, .. } = SOUND.evidence();
    let Agreement { offer, acceptance } = agreement.unwrap();
    vec![
        document(NORTH.certificate()),
        Vector { name: "intertie/certificate/1.south".into(), ..document(SOUTH.certificate()) },
        document(revocation()),
        document(charter),
        document(NORTH.key().sign(sample::card())),
        document(SOUTH.key().sign(sample::invitation())),
        document(offer),
        document(acceptance),
        document(contract.proposal.clone()),
        value("Hash.proposal", contract.id()),
        document(contract.grant),
        document(contract.permit.unwrap()),
        document(contract.receipt.unwrap()),
        document(contract.received.unwrap()),
        document(release()),
        document(decline()),
        document(termination()),
        document(settlement().statement),
        document(settlement().endorsement),
        document(NORTH.key().sign(Seal { issued: START, content: Hash([0x64; 32]) })),
        document(NORTH.key().sign(sample::sublease(&contract.proposal))),
        value("Appointment", appointment(&contract.proposal)),
        value("Task", sample::task()),
        value("Hash.task", sample::task().hash()),
    ]
}

fn wire() -> Vec<Vector> {
    let Evidence { charter, agreement, contract: whole, .. } = SOUND.evidence();
    let (agreement, contract) = (agreement.unwrap(), whole.id());
    let fingerprint = value("Fingerprint", Some(Fingerprint::of(&whole)));
    let Contract { proposal, grant, permit, receipt, received, .. } = whole;
    let Contract { onward, original, .. } = sample::chain(|_| {}, |_| {}).contract;
    let certificates = vec![SOUTH.certificate()];
    let (card, task) = (NORTH.key().sign(sample::card()), Some(Arc::new(sample::task())));
    let own = Listing { certificate: NORTH.certificate(), card: card.clone() };
    let about = About { card, revision: 4, rules: vec![sample::rule()], reach: vec![reach()] };
    let (user, group) = ("ada".into(), "/atlas".into());
    let petition =
        Petition { id: 9, vo: sample::OTHER_VO, edition: 2, user, group, change: Change::Rebalance };
    let ask = Message::Ask { id: 9, proposal: Box::new(Proposal::clone(&proposal)) };
    let inquire = Message::Inquire { id: 9, proposal: Box::new(Proposal::clone(&proposal)), until: START };
    let rooms = vec![Room { from: START, most: sample::amount(8, 16, 1), nodes: vec![proposal.shape] }];
    let quote = Quote { rooms, charges: appointment(&proposal).charges, pace: 1250, obstacle: None };
    let wholes = vec![Leg { proposal: proposal.clone(), grant: grant.clone() }];
    let used = Refusal::never(RuleName::InvitationUsed, "the invitation has already been used");
    let busy = Refusal::later(RuleName::PoolBusy, "the pool has 4 CPUs", Some(START));
    vec![
        variant(Opening::Hello { oldest: 1, newest: 2, certificate: NORTH.certificate() }),
        variant(Opening::Fetch { contract, part: Part::Stdout, offset: 300, follow: true }),
        variant(Opening::Clock),
        variant(Opening::Ledger { since: START }),
        variant(Opening::Probe { bytes: 1 << 20 }),
        fingerprint,
        variant(Delivery::Bytes(100)),
        variant(Delivery::Missing),
        variant(Message::Join { offer: agreement.offer.clone(), about: about.clone() }),
        variant(Message::JoinRefused { offer: agreement.id(), refusal: used }),
        variant(Message::Standing { about, agreements: vec![agreement.clone()], papers: Hash([0x65; 32]) }),
        variant(Message::Advert(sample::advert())),
        variant(Message::Propose { proposal: proposal.clone(), certificate: Some(NORTH.certificate()) }),
        variant(Message::Refuse { contract, refusal: busy }),
        variant(Message::Want(Want { contract, permit, task, wish: Wish::Cancel, received })),
        variant(Message::Status(Status {
            proposal,
            grant,
            progress: Progress::Ready,
            onward,
            wholes,
            original,
            certificates,
        })),
        variant(Message::Unknown { contract }),
        variant(Message::Charter(charter)),
        variant(Message::Release(release())),
        variant(Message::Petition(petition)),
        variant(ask),
        variant(Message::Answer { id: 9, refusal: None }),
        variant(Message::Paper(Paper::Decline(decline()))),
        variant(Message::Statement { id: 9, statement: settlement().statement, unsettled: vec![contract] }),
        variant(Message::Directory { own: own.clone(), digest: Hash([0x66; 32]) }),
        variant(Message::Cards(vec![own])),
        variant(inquire),
        variant(Message::Quote { id: 9, quote: Ok(quote) }),
        variant(Message::Forecasts(vec![Forecast {
            site: SOUTH.id(),
            bandwidth: Some(1 << 20),
            round_trip: None,
        }])),
        variant(Message::Keys { certificates: vec![NORTH.certificate()], revocation: Some(revocation()) }),
        variant(Message::Latest(vec![SOUND.evidence().contract])),
        variant(Message::Recall { id: 9, after: Some((START, contract)) }),
        variant(Message::Recollection(Recollection {
            id: 9,
            after: None,
            contracts: vec![SOUND.evidence()],
            last: Some((START, contract)),
        })),
        variant(Paper::Offer(agreement.offer.clone())),
        variant(Paper::Agreement(agreement)),
        variant(Paper::Decline(decline())),
        variant(Paper::Termination(termination())),
        variant(Paper::Settlement(settlement())),
        variant(Progress::Staging),
        variant(Progress::Ready),
        variant(Progress::Queued(START)),
        variant(Progress::Running(START)),
        variant(Progress::Ended(receipt.unwrap())),
        variant(Progress::Noticed(START, START + Span::minutes(5))),
    ]
}

/// The order of variants is part of the layout, and a document shows only one of each enum's.
fn small_enums() -> Vec<Vector> {
    use Ending::*;
    let endings = [
        NotStarted,
        Exited(3),
        Signalled(9),
        TimedOut,
        OutOfMemory,
        OutputLimit,
        Cancelled,
        Preempted,
        Lost,
        Elapsed,
        Amended,
    ];
    let mut vectors = Vec::from(endings.map(variant));
    vectors.extend([Part::Inputs, Part::Stdout, Part::Stderr, Part::Outputs].map(variant));
    vectors.extend([Wish::Run, Wish::Withdraw, Wish::Cancel, Wish::Reclaim].map(variant));
    vectors.extend(Mode::ALL.map(variant));
    vectors.extend([Change::AddGroup, Change::RemoveGroup].map(variant));
    let people = [Change::AddMember, Change::RemoveMember, Change::AddManager, Change::RemoveManager];
    vectors.extend(people.map(|change| variant(change(sample::ada()))));
    vectors.extend([Change::AddSite, Change::RemoveSite].map(|change| variant(change(SOUTH.id()))));
    let (quota, split) = (Change::SetQuota(Box::new(sample::quota())), Change::Split(vec![(SOUTH.id(), 2)]));
    vectors.extend(
        [
            quota,
            Change::SetShare(3),
            split,
            Change::Rebalance,
            Change::SetLease(Span::days(9)),
            Change::Dissolve,
        ]
        .map(variant),
    );
    vectors.extend([Grade::Firm, Grade::BestEffort].map(variant));
    vectors
}

/// What version 0.2.0 has added.
fn features() -> Vec<Vector> {
    let card = NORTH.key().sign(Card {
        features: Feature::names(Feature::ALL),
        disk_limit: 1 << 40,
        ..sample::card()
    });
    let books_room = sample::Recipe {
        proposal: |proposal| {
            (proposal.disk, proposal.gpu_kind) = (Some(5 << 30), "gpu.big".parse().ok());
            proposal.trees = vec![Blob { hash: Hash([0x74; 32]), size: 8192 }];
            let tree = Blob { hash: Hash([0x69; 32]), size: 4096 };
            (proposal.input_tree, proposal.has_outbound) = (Some(InputTree { tree, is_shared: true }), true);
            proposal.yields = true;
        },
        ..sample::SOUND
    };
    let proposal = books_room.evidence().contract.proposal;
    let (path, home) = ("/home/ada/run".into(), Some("/home/ada".into()));
    let extras = vec![
        Extra::Folder(SubmitFolder { path, home, is_named: true, umask: 0o27 }),
        Extra::Links,
        Extra::Patterns,
        Extra::Stdin,
        Extra::Signal(Warning { signal: 10, before: Span::seconds(90), is_for_script: true }),
        Extra::Variable(b"WHO".into(), b"Jos\xe9".into()),
        Extra::Bundle(sample::bundle()),
        Extra::With(Mount { tree: Hash([0x74; 32]), path: "/home/ada/env".into() }),
        Extra::Image(Image { tree: Hash([0x75; 32]), name: "tool:1".into(), folder: Some("/app".into()) }),
        Extra::Modules(vec!["gcc/12".into()]),
        Extra::Places(intertie_protocol::Places {
            folders: vec!["/vol".into()],
            spare_folders: vec!["/app".into()],
            files: vec!["/in".into()],
            streams: [Some("/in".into()), None, None],
        }),
        Extra::Terminal,
    ];
    let task = Some(Arc::new(sample::task()));
    let want = Want { contract: Hash([0x6a; 32]), permit: None, task, wish: Wish::Run, received: None };
    let beyond = vec![(SOUTH.id(), Feature::names([Feature::Stdin]))];
    let modules = vec![Modules::new("main".parse().unwrap(), ["gcc/12".into()].into())];
    let mut vectors = vec![
        Vector { name: "intertie/card/2".into(), ..document(card.clone()) },
        Vector { name: "intertie/proposal/2".into(), ..document(proposal) },
        value("Hash.task/2", Task { extras: extras.clone(), ..sample::task() }.hash()),
        variant(Message::Features(Features {
            card,
            revision: 4,
            beyond,
            outbound: vec!["atlas".parse().unwrap()],
            modules,
            maintenance: vec![Maintenance {
                pool: Some(sample::name("main")),
                from: START,
                until: START + Span::hours(4),
            }],
        })),
        variant(Message::WantWith(want, extras.clone())),
        variant(Message::PeopleKey(intertie_protocol::VoId([2; 32]), [9; 32])),
        Vector {
            name: "intertie/charter/2".into(),
            ..document(RootKey::from_secret(&[0x76; 32]).sign(governed()))
        },
        variant(Message::Report(Report {
            release: release(),
            lines: vec![Line { path: "/atlas".into(), jobs: vec![(START, Tally([1, 2, 3, 4, 5, 6]))] }],
            is_leaving: true,
        })),
        variant(Message::Overview(Overview {
            vo: sample::OTHER_VO,
            issued: START,
            groups: release().groups.clone(),
            missing: vec![SOUTH.id()],
        })),
        variant(Message::PetitionWith(
            Petition {
                id: 1,
                vo: sample::OTHER_VO,
                edition: 2,
                user: "ada".into(),
                group: "/atlas".into(),
                change: Change::AddGroup,
            },
            vec![Edit { group: "/atlas/a".into(), change: Change::SetShare(3) }],
        )),
        variant(Message::VoKey(sample::OTHER_VO, [8; 32])),
        variant(Message::Plea(plea())),
        value("Plea", plea()),
        variant(Change::SetFloor(Tally([1, 2, 3, 4, 5, 6]))),
        variant(Change::HandOver(SOUTH.id())),
        variant(Change::NameHeir(SOUTH.id(), Span::days(7))),
        variant(Change::DismissHeir),
        variant(Change::Forget(SOUTH.id())),
        variant(Change::Recover),
        variant(Opening::Census { vo: sample::OTHER_VO, during: START..START + Span::days(1) }),
        value(
            "Census",
            Census {
                rows: vec![Consumption {
                    group: "/atlas".into(),
                    user: "ada".into(),
                    home: NORTH.id(),
                    host: SOUTH.id(),
                    jobs: 1,
                    cpu_ms: 2,
                    gpu_ms: 3,
                }],
                missing: vec![SOUTH.id()],
                others: vec![],
            },
        ),
        variant(Part::Stdin),
        variant(Opening::Manifest { contract: Hash([0x6a; 32]), tree: Hash([0x74; 32]) }),
        variant(Opening::Chunks { contract: Hash([0x6a; 32]), tree: Hash([0x74; 32]) }),
        variant(Opening::Pieces { contract: Hash([0x6a; 32]), part: Part::Outputs }),
        variant(Opening::Look {
            contract: Hash([0x6a; 32]),
            look: Look { path: "out".into(), is_listing: true, offset: 7 },
        }),
        variant(Sight::Entries {
            entries: vec![Seen { name: "a".into(), mode: 0o100_644, size: 5, modified: Time(6) }],
            has_more: true,
        }),
        variant(Sight::Bytes { bytes: "ab".into(), size: 9 }),
        variant(Sight::Refused("no".into())),
        variant(TreeRecord::Folder { depth: 0, name: "bin".into(), mode: 0o750 }),
        variant(TreeRecord::Link { depth: 1, name: "py".into(), target: "python".into() }),
        variant(TreeRecord::File { depth: 1, name: "python".into(), mode: 0o755, modified: (7, 8) }),
        variant(TreeRecord::Piece(Piece::Hole(9))),
        variant(TreeRecord::HardLink { depth: 0, name: "b".into(), of: "bin/a".into() }),
        variant(Piece::Chunk(Hash([0x63; 32]), 10)),
        variant(Piece::Hole(9)),
    ];
    vectors.extend(extras.into_iter().map(variant));
    vectors
}

/// What sites with the feature `on-demand` say.
fn on_demand() -> Vec<Vector> {
    let (site, card) = (Prefix::of(&NORTH.id().0), NORTH.key().sign(sample::card()));
    let (mark, held) = (Mark { site, rank: (1, START) }, Prefix::of(&card.id().0));
    vec![
        variant(Message::Gossip(Gossip::News(vec![]))),
        variant(Message::Measure(vec![SOUTH.id()])),
        variant(Gossip::Summary(Hash([0x66; 32]))),
        variant(Gossip::Compare(vec![(Sector::ALL.part(5), Sketch::Marks(vec![]))])),
        variant(Gossip::News(vec![mark])),
        variant(Gossip::Request(vec![(site, Some(held))])),
        variant(Gossip::Supply(vec![Supplied::Lacking(site)])),
        variant(Sketch::Marks(vec![mark])),
        variant(Sketch::Sums(std::array::from_fn(|digit| digit as u64))),
        variant(Supplied::Whole(Listing { certificate: NORTH.certificate(), card })),
        variant(Supplied::Revised(crate::gossip::revision())),
        variant(Supplied::Lacking(site)),
    ]
}

pub(crate) fn all() -> Vec<Vector> {
    [documents(), wire(), small_enums(), features(), on_demand()].into_iter().flatten().collect()
}

fn lines() -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = include_str!("../vectors.txt").lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split_once(' ').expect("a line is a name, a space and hexadecimal digits"))
}

fn golden(name: &str) -> &'static str {
    lines().find(|line| line.0 == name).map_or("", |line| line.1)
}

#[test]
fn each_value_encodes_to_its_golden_bytes() {
    let made = all().into_iter().map(|vector| (vector.name, hex::encode(vector.bytes)));
    let differing: Vec<_> =
        made.filter(|(name, hex)| golden(name) != hex).map(|(name, hex)| format!("{name} {hex}")).collect();
    assert!(differing.is_empty(), "these differ from vectors.txt:\n{}\n", differing.join("\n"));
}

#[test]
fn the_golden_bytes_decode_to_each_value() {
    for Vector { name, decode, .. } in all() {
        assert_eq!(decode(&hex::decode(golden(&name)).unwrap()), Ok(true), "{name}");
    }
}

#[test]
fn the_file_has_one_line_for_each_value_and_no_other() {
    let names: Vec<_> = all().into_iter().map(|vector| vector.name).collect();
    assert_eq!(lines().map(|line| line.0).collect::<Vec<_>>(), names);
}

/// A tag beyond the last is refused with the number of variants, which shows a new one that has no vector.
#[test]
fn every_variant_has_a_vector() {
    for kind in [
        "Opening.",
        "Delivery.",
        "Message.",
        "Paper.",
        "Progress.",
        "Ending.",
        "Part.",
        "Wish.",
        "Grade.",
        "Mode.",
        "Change.",
        "Extra.",
        "TreeRecord.",
        "Piece.",
        "Gossip.",
        "Sketch.",
        "Supplied.",
    ] {
        let vectors: Vec<_> = all().into_iter().filter(|vector| vector.name.starts_with(kind)).collect();
        let error = (vectors[0].decode)(&u32::MAX.to_le_bytes()).unwrap_err().to_string();
        assert!(error.contains(&format!("variant index 0 <= i < {}\"", vectors.len())), "{kind} {error}");
    }
}
