//! Fixed keys and one settled contract. The golden vectors are made from these values.

use intertie_protocol::*;

/// 2026-01-01T00:00:00Z.
pub(crate) const START: Time = Time(1_767_225_600_000);

/// A site with one of its working keys. Every byte of the root secret is `seed`, and of the working
/// secret `seed + serial`.
#[derive(Clone, Copy)]
pub(crate) struct Party {
    pub(crate) name: &'static str,
    pub(crate) seed: u8,
    pub(crate) serial: u8,
}

pub(crate) const NORTH: Party = Party { name: "north", seed: 0x10, serial: 1 };
pub(crate) const SOUTH: Party = Party { name: "south", seed: 0x20, serial: 2 };
pub(crate) const EAST: Party = Party { name: "east", seed: 0x30, serial: 1 };
pub(crate) const VO_SECRET: [u8; 32] = [0x40; 32];
pub(crate) const OTHER_VO: VoId = VoId([0x41; 32]);

impl Party {
    pub(crate) fn root(self) -> RootKey {
        RootKey::from_secret(&[self.seed; 32])
    }

    pub(crate) fn key(self) -> WorkingKey {
        self.root().certify(name(self.name), self.serial.into(), &[self.seed + self.serial; 32], START)
    }

    pub(crate) fn certificate(self) -> Signed<Certificate> {
        self.key().certificate().clone()
    }

    pub(crate) fn id(self) -> SiteId {
        self.key().site()
    }
}

pub(crate) fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub(crate) fn amount(cpus: u64, gibibytes: u64, gpus: u64) -> Amount {
    Amount { cpus, memory: gibibytes << 30, gpus }
}

pub(crate) fn task() -> Task {
    Task {
        salt: [0x50; 16],
        command: vec!["echo".into(), "grüezi".into()],
        env: vec![("LANG".into(), "C.UTF-8".into())],
        outputs: vec!["out/result.txt".into()],
        parts: vec![intertie_protocol::Ranks { count: 8, cpus: 2, nodes: 3 }],
        is_virtual: true,
        extras: vec![],
    }
}

pub(crate) fn card() -> Card {
    let protection = Protection { keep: amount(2, 4, 0), lend: amount(32, 64, 1), recall: Span::hours(1) };
    let main = Pool {
        name: name("main"),
        nodes: 4,
        node: amount(16, 64, 2),
        attributes: vec![name("x86_64")],
        speed: 1250,
        longest: Span::days(2),
        guests: Guests::Welcome(protection),
        queue: Some(intertie_protocol::Queue { reserves: true, spans: true, spans_confined: false }),
        is_networked: true,
    };
    let own =
        Pool { name: name("own"), guests: Guests::Refused("no sandbox".into()), queue: None, ..main.clone() };
    Card {
        disk_limit: 0,
        issued: START,
        configured: START - Span::hours(1),
        version: name("0.1.0"),
        partners: vec![SOUTH.id()],
        relays: true,
        vo: OTHER_VO,
        addresses: vec!["north.example:7401".into()],
        pools: vec![main, own],
        input_limit: 1 << 30,
        output_limit: 1 << 31,
        features: vec![],
    }
}

pub(crate) fn advert() -> Advert {
    let steps = vec![Step { until: START + Span::hours(2), free: amount(24, 96, 3) }];
    let vacancy = Vacancy {
        pool: name("main"),
        widest: amount(16, 64, 2),
        steps,
        long: amount(8, 32, 1),
        load: 625,
        pace: 2250,
    };
    Advert {
        beyond: vec![(EAST.id(), vec![vacancy.clone()])],
        seeking: true,
        lasts: Span::minutes(11),
        pools: vec![vacancy],
        capped: vec![(OTHER_VO, amount(3, 6, 0))],
    }
}

pub(crate) fn invitation() -> Invitation {
    Invitation {
        certificate: SOUTH.certificate(),
        addresses: vec!["south.example:7401".into(), "[2001:db8::1]:7401".into()],
        secret: [0x60; 16],
        expires: START + Span::days(1),
        give: Terms::lending(amount(8, 32, 1), vec![OTHER_VO]),
        take: Terms::lending(Amount::UNLIMITED, vec![OTHER_VO]),
        joiners_vo: true,
        lasts: Some(Span::days(30)),
        notice: Span::minutes(5),
    }
}

pub(crate) fn ada() -> Person {
    Person { site: NORTH.id(), user: "ada".into() }
}

pub(crate) fn quota() -> Quota {
    let (limit, borrow, lend) = (Tally([1, 2, 3, 4, 5, 6]), Tally([7; 6]), Tally([8; 6]));
    Quota { mode: Mode::Extensible, limit, borrow, lend, period: Span::days(7) }
}

pub(crate) fn rule() -> Rule {
    Rule {
        vo: "atlas@1f".parse().unwrap(),
        welcome: true,
        banned_groups: vec!["/atlas/test".into()],
        banned_users: vec!["mallory".into()],
        pools: Some(vec![name("main")]),
        cap: amount(8, 16, 0),
        longest: Span::hours(12),
        price: Rates { cpu_hour: 1500, gpu_hour: 0 },
        hours: Week::from_fn(|hour| (18..5 * 24 + 8).contains(&hour) && !(8..18).contains(&(hour % 24))),
    }
}

pub(crate) fn charter() -> Charter {
    let [nominal, cap, held, excess] = [1, 2, 3, 4].map(|part| Tally([part; 6]));
    let allowances = vec![Allowance { weight: 5, nominal, cap, held, excess }];
    let production = Group {
        members: vec![ada()],
        share: 3,
        quota: quota(),
        allowances,
        ..Group::new("/atlas/production".into())
    };
    Charter {
        version: 3,
        edition: 2,
        vouchers: vec![NORTH.id(), EAST.id()],
        holders: vec![Holder { site: EAST.id(), expires: START + Span::days(30) }],
        groups: vec![Group { managers: vec![ada()], ..Group::new("/atlas".into()) }, production],
        ..Charter::new(name("atlas"), NORTH.id(), START)
    }
}

/// The two directions differ, so that reading the wrong one shows.
fn offer(partner: SiteId, vo: VoId) -> Offer {
    let take = Terms {
        vos: vec![vo, OTHER_VO],
        at_once: amount(16, 64, 4),
        longest: Span::hours(4),
        open_contracts: 10,
        budget: Some(Budget { period: Span::days(30), cpu_hours: 5000, gpu_hours: 100 }),
        credit: Some(9_000_000),
        rates: Rates { cpu_hour: 1000, gpu_hour: 50_000 },
        top_rates: Rates { cpu_hour: 2000, gpu_hour: 50_000 },
        preemptible: false,
        transit: true,
    };
    Offer {
        partner,
        give: Terms::lending(amount(2, 8, 0), vec![]),
        take,
        issued: START + Span::seconds(1),
        expires: START + Span::days(365),
        skew: Span::seconds(60),
        notice: Span::minutes(5),
        invitation: Some(Hash([0x61; 32])),
        series: Hash([0x61; 32]),
        version: 2,
        round: 1,
        note: "for the spring".into(),
    }
}

fn proposal(provider: SiteId, agreement: Option<Hash>, charter: &Signed<Charter>) -> Proposal {
    let inputs = Some(Blob { hash: Hash::of(b"inputs"), size: 6 });
    Proposal {
        disk: None,
        trees: vec![],
        gpu_kind: None,
        input_tree: None,
        has_outbound: false,
        yields: false,
        provider,
        agreement,
        job: JobId([0x70; 32]),
        attempt: 1,
        nonce: 0x0102_0304_0506_0708,
        vo: charter.vo(),
        charter: charter.id(),
        group: "/atlas/production".into(),
        user: "ada".into(),
        path: vec![NORTH.id()],
        onward: vec![],
        pool: name("main"),
        shape: Shape { nodes: 2, each: amount(4, 8, 1) },
        grade: Grade::BestEffort,
        not_before: START + Span::minutes(1),
        start_by: START + Span::minutes(20),
        duration: Span::hours(1),
        permit_by: START + Span::minutes(3),
        rates: Rates { cpu_hour: 1000, gpu_hour: 50_000 },
        preemptible: false,
        work: Some(Work { task: task().hash(), inputs, output_limit: 1000, retention: Span::days(7) }),
        appointment: None,
    }
}

fn outcome() -> Outcome {
    Outcome {
        ending: Ending::Exited(3),
        note: "out/core was left out".into(),
        started: Some(START + Span::minutes(5)),
        ended: START + Span::minutes(35),
        cpu_time: Span::minutes(200),
        peak_memory: 5 << 30,
        stdout: Some(Blob { hash: Hash::of(b"stdout"), size: 400 }),
        stderr: None,
        outputs: Some(Blob { hash: Hash::of(b"outputs"), size: 600 }),
    }
}

/// How to make evidence for a contract that north consumes. Each edit comes before its document is signed,
/// and later documents name what was signed, so an edit breaks no signature and no link but its own.
#[derive(Clone, Copy)]
pub(crate) struct Recipe {
    pub(crate) provider: Party,
    pub(crate) agreed: bool,
    /// Documents, by tag, that another party than the rightful one signs.
    pub(crate) signers: &'static [(&'static str, Party)],
    pub(crate) charter: fn(&mut Charter),
    pub(crate) offer: fn(&mut Offer),
    pub(crate) acceptance: fn(&mut Acceptance),
    pub(crate) proposal: fn(&mut Proposal),
    pub(crate) grant: fn(&mut Grant),
    pub(crate) permit: fn(&mut Permit),
    pub(crate) outcome: fn(&mut Outcome),
    pub(crate) receipt: fn(&mut Receipt),
    pub(crate) received: fn(&mut Received),
}

pub(crate) const SOUND: Recipe = Recipe {
    provider: SOUTH,
    agreed: true,
    signers: &[],
    charter: |_| {},
    offer: |_| {},
    acceptance: |_| {},
    proposal: |_| {},
    grant: |_| {},
    permit: |_| {},
    outcome: |_| {},
    receipt: |_| {},
    received: |_| {},
};

pub(crate) fn edited<T>(mut value: T, edit: impl FnOnce(&mut T)) -> T {
    edit(&mut value);
    value
}

impl Recipe {
    fn sign<T: Document>(self, rightful: Party, body: T, edit: fn(&mut T)) -> Signed<T> {
        let other = self.signers.iter().find(|(tag, _)| *tag == T::TAG);
        other.map_or(rightful, |(_, party)| *party).key().sign(edited(body, edit))
    }

    pub(crate) fn evidence(self) -> Evidence {
        let (site, issued) = (self.provider.id(), |seconds| START + Span::seconds(seconds));
        let charter = RootKey::from_secret(&VO_SECRET).sign(edited(charter(), self.charter));
        let agreement = self.agreed.then(|| {
            let offer = self.sign(NORTH, offer(site, charter.vo()), self.offer);
            let acceptance = Acceptance { offer: offer.id(), issued: issued(2) };
            Agreement { offer, acceptance: self.sign(self.provider, acceptance, self.acceptance) }
        });
        let proposal = proposal(site, agreement.as_ref().map(Agreement::id), &charter);
        let proposal = self.sign(NORTH, proposal, self.proposal);
        let id = proposal.id();
        let grant = Grant { contract: id, issued: issued(121), downstream: None, hosts: "n1,n2".into() };
        let grant = self.sign(self.provider, grant, self.grant);
        let fellows = vec![Fellow { site: name("south"), hosts: "n1,n2".into(), shape: proposal.shape }];
        let permit = Permit {
            contract: id,
            site,
            job: proposal.job,
            attempt: 1,
            issued: issued(122),
            rank: 0,
            fellows,
        };
        let permit = self.sign(NORTH, permit, self.permit);
        let outcome = edited(outcome(), self.outcome);
        let cost = proposal.cost(&outcome);
        let receipt = Receipt { contract: id, permit: Some(permit.id()), outcome, cost };
        let receipt = self.sign(self.provider, receipt, self.receipt);
        let received = Some(self.sign(NORTH, Received { receipt: receipt.id() }, self.received));
        Evidence {
            certificates: [NORTH, SOUTH, EAST].map(Party::certificate).into(),
            charter,
            agreement,
            contract: Contract {
                permit: Some(permit),
                receipt: Some(receipt),
                received,
                ..Contract::new(proposal, grant)
            },
        }
    }
}

/// South passes north's job on to east. The edits are to east's proposal and receipt.
pub(crate) fn chain(onward: fn(&mut Proposal), original: fn(&mut Receipt)) -> Evidence {
    let mut evidence = Recipe { proposal: |p| p.onward = vec![EAST.id()], ..SOUND }.evidence();
    let Contract { proposal, grant, permit, receipt, .. } = evidence.contract.clone();
    let further = proposal.passed_on(Some(Hash([0x62; 32])), 7, Rates::default()).unwrap();
    let further = SOUTH.key().sign(edited(further, onward));
    let id = further.id();
    let leg =
        Leg { proposal: further, grant: EAST.key().sign(Grant { contract: id, ..Grant::clone(&grant) }) };
    let permit =
        NORTH.key().sign(Permit { contract: id, site: EAST.id(), ..Permit::clone(&permit.unwrap()) });
    let receipt = Receipt { permit: Some(permit.id()), ..Receipt::clone(&receipt.unwrap()) };
    let original = edited(Receipt { contract: id, cost: 0, ..receipt.clone() }, original);
    evidence.contract = Contract {
        onward: vec![leg],
        permit: Some(permit),
        original: Some(EAST.key().sign(original)),
        receipt: Some(SOUTH.key().sign(receipt)),
        ..Contract::new(proposal, SOUTH.key().sign(Grant { downstream: Some(id), ..Grant::clone(&grant) }))
    };
    evidence
}

/// Makes a proposal one for a reservation.
pub(crate) fn reserve(proposal: &mut Proposal) {
    (proposal.work, proposal.grade, proposal.start_by) = (None, Grade::Firm, proposal.permit_by);
    proposal.appointment = Some(Box::default());
}

/// Of half of `whole`, which north holds at south, to east.
pub(crate) fn sublease(whole: &Signed<Proposal>) -> Sublease {
    Sublease {
        to: EAST.id(),
        within: whole.id(),
        onward: vec![SOUTH.id()],
        pool: whole.pool.clone(),
        shape: Shape { nodes: 1, ..whole.shape },
        start: whole.not_before,
        duration: Span::minutes(30),
        nonce: 7,
    }
}

pub(crate) fn verdict(evidence: &Evidence) -> Result<(), String> {
    evidence.verify().map(drop).map_err(|invalid| invalid.to_string())
}

#[track_caller]
pub(crate) fn accepted(recipe: Recipe) {
    assert_eq!(verdict(&recipe.evidence()), Ok(()));
}

/// The reason shows that the intended rule refused it, and no other.
#[track_caller]
pub(crate) fn refused(recipe: Recipe, reason: &str) {
    assert_eq!(verdict(&recipe.evidence()), Err(reason.into()));
}

pub(crate) fn bundle() -> Bundle {
    let members = vec![
        Member { values: vec!["1".into()], command: None },
        Member { values: vec!["2".into()], command: Some(vec!["true".into()]) },
    ];
    Bundle { limit: Span::minutes(5), slice: Span::seconds(20), variables: vec!["INDEX".into()], members }
}
