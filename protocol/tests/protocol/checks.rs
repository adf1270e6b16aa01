//! The rules of single documents, each at its limit and one step beyond.

use intertie_protocol::*;

use crate::sample::*;

/// A sound value and its rules.
type Subject<T> = (T, fn(&T) -> Result<(), Invalid>);

fn text(length: usize) -> String {
    "x".repeat(length)
}

/// `set` puts a number into a sound value, which `check` must accept at `limit` and refuse at `beyond`.
#[track_caller]
fn bounded<T: Clone>(
    (sound, check): &Subject<T>,
    [limit, beyond]: [usize; 2],
    set: impl Fn(&mut T, usize),
    reason: &str,
) {
    let verdict = |n| check(&edited(sound.clone(), |value| set(value, n))).map_err(|error| error.to_string());
    assert_eq!(verdict(limit), Ok(()));
    assert_eq!(verdict(beyond), Err(reason.into()));
}

fn subject<T: Document + Clone>(sound: &T) -> Subject<T> {
    (sound.clone(), T::check)
}

#[test]
fn evidence_applies_each_documents_own_rules() {
    let long_user = "a user or group is longer than 255 bytes";
    refused(Recipe { charter: |c| c.groups[0].managers[0].user = text(256), ..SOUND }, long_user);
    refused(Recipe { offer: |o| o.skew = Span::hours(2), ..SOUND }, "the skew is more than an hour");
    refused(Recipe { proposal: |p| p.path.clear(), ..SOUND }, "a chain has 1 to 8 contracts");
    refused(Recipe { outcome: |o| o.note = text(1025), ..SOUND }, "a note is longer than 1024 bytes");
}

#[test]
fn a_proposal_is_bounded() {
    let it = &subject::<Proposal>(&SOUND.evidence().contract.proposal);
    for edge in [[1, 0], [100_000, 100_001]] {
        bounded(it, edge, |p, n| p.shape.nodes = n as u32, "a proposal names 1 to 100000 nodes");
    }
    let size = "a proposal's size is out of range";
    bounded(it, [1, 0], |p, n| p.shape.each.cpus = n as u64, size);
    bounded(it, [0, 1], |p, n| p.shape.each.cpus = (1 << 24) + n as u64, size);
    bounded(it, [0, 1], |p, n| p.shape.each.memory = (1 << 46) + n as u64, size);
    bounded(it, [0, 1], |p, n| p.shape.each.gpus = (1 << 16) + n as u64, size);
    bounded(it, [1, 0], |p, n| p.duration = Span(n as u64), "a duration is out of range");
    bounded(it, [0, 1], |p, n| p.duration = Span::days(3650) + Span(n as u64), "a duration is out of range");
    bounded(it, [0, 1], |p, n| p.not_before = p.start_by + Span(n as u64), "a start window is empty");
    let late = "a permit may not come after the start window";
    bounded(it, [0, 1], |p, n| p.permit_by = p.start_by + Span(n as u64), late);
    bounded(it, [255, 256], |p, n| p.user = text(n), "a user or group is longer than 255 bytes");
    bounded(it, [255, 256], |p, n| p.group = text(n), "a user or group is longer than 255 bytes");
    for edge in [[1, 0], [8, 9]] {
        bounded(
            it,
            edge,
            |p, n| p.path = (0..n as u8).map(|n| SiteId([n; 32])).collect(),
            "a chain has 1 to 8 contracts",
        );
    }
    bounded(it, [0, 1], |p, n| p.onward = vec![[EAST, NORTH][n].id()], "a chain comes to a site twice");
}

#[test]
fn a_receipts_note_is_bounded() {
    let it = &subject::<Receipt>(&SOUND.evidence().contract.receipt.unwrap());
    bounded(it, [1024, 1025], |r, n| r.outcome.note = text(n), "a note is longer than 1024 bytes");
}

#[test]
fn a_job_that_did_not_start_has_no_start_time() {
    let recipe = Recipe { outcome: |o| o.ending = Ending::NotStarted, ..SOUND };
    refused(recipe, "a job that did not start has a start time");
}

#[test]
fn a_job_that_may_have_run_had_a_permit() {
    let unpermitted = Recipe { receipt: |r| r.permit = None, ..SOUND };
    refused(unpermitted, "a job was started without a permit");
    let lost = Recipe { outcome: |o| *o = Outcome::bare(Ending::Lost, START, ""), ..unpermitted };
    refused(lost, "a job was started without a permit");
}

#[test]
fn an_offer_is_bounded() {
    let it = &subject::<Offer>(&SOUND.evidence().agreement.unwrap().offer);
    bounded(
        it,
        [3_600_000, 3_600_001],
        |o, n| (o.skew, o.take.transit) = (Span(n as u64), false),
        "the skew is more than an hour",
    );
    bounded(it, [60_000, 60_001], |o, n| o.skew = Span(n as u64), "transit needs a skew of at most 60 s");
    bounded(it, [1024, 1025], |o, n| o.note = text(n), "a note is longer than 1024 bytes");
    bounded(it, [2000, 2001], |o, n| o.take.rates.cpu_hour = n as u64, "a range of prices is empty");
    bounded(it, [256, 257], |o, n| o.give.vos = vec![OTHER_VO; n], "terms cover more than 256 VOs");
    bounded(it, [256, 257], |o, n| o.take.vos = vec![OTHER_VO; n], "terms cover more than 256 VOs");
}

#[test]
fn an_invitation_is_bounded() {
    let it = &subject(&invitation());
    bounded(it, [16, 17], |i, n| i.addresses = vec![text(1); n], "more than 16 addresses");
    bounded(it, [256, 257], |i, n| i.give.vos = vec![OTHER_VO; n], "terms cover more than 256 VOs");
    bounded(it, [256, 257], |i, n| i.take.vos = vec![OTHER_VO; n], "terms cover more than 256 VOs");
}

#[test]
fn a_charter_is_bounded() {
    let it = &subject::<Charter>(&SOUND.evidence().charter);
    bounded(it, [256, 257], |c, n| c.vouchers = vec![NORTH.id(); n], "a charter has more than 256 sites");
    bounded(
        it,
        [255, 256],
        |c, n| c.groups[0].managers[0].user = text(n),
        "a user or group is longer than 255 bytes",
    );
    bounded(
        it,
        [18_000, 19_000],
        |c, n| c.groups[0].members = vec![ada(); n],
        "a charter is larger than 768K",
    );
    bounded(it, [1, 0], |c, n| c.groups[1].share = n as u32, "a group's share is zero");
    bounded(
        it,
        [1, 2],
        |c, n| c.holders = vec![c.holders[0]; n],
        "a group's allowances do not match the holders",
    );
    for edge in [[60, 0], [120, 90]] {
        bounded(
            it,
            edge,
            |c, n| c.groups[1].quota.period = Span::minutes(n as u64),
            "a period is a month, or whole hours from 1h to 366d",
        );
    }
    bounded(it, [0, 1], |c, n| c.groups.rotate_left(n), "a charter's groups are out of order");
    bounded(it, [0, 1], |c, n| c.groups[1].path += &"/x".repeat(n), "a group has no name or no parent");
    let deepen = |c: &mut Charter, n: usize| {
        c.groups.extend((1..n).map(|depth| Group::new(format!("/atlas{}", "/x".repeat(depth)))))
    };
    bounded(it, [8, 9], deepen, "groups are more than 8 deep");
}

#[test]
fn a_card_is_bounded() {
    let it = &subject(&card());
    bounded(it, [16, 17], |c, n| c.addresses = vec![text(1); n], "more than 16 addresses");
    bounded(it, [1024, 1025], |c, n| c.partners = vec![EAST.id(); n], "a card has more than 1024 partners");
    bounded(it, [300, 301], |c, n| c.addresses[0] = text(n), "an address is not host:port");
    for edge in [[0x21, 0x20], [0x7e, 0x7f]] {
        bounded(it, edge, |c, n| c.addresses[0].push(char::from(n as u8)), "an address is not host:port");
    }
    bounded(it, [64, 65], |c, n| c.pools = vec![c.pools[0].clone(); n], "a card has more than 64 pools");
    for edge in [[1, 0], [100_000, 100_001]] {
        bounded(it, edge, |c, n| c.pools[1].nodes = n as u32, "a pool has 1 to 100000 nodes");
    }
    for edge in [[1, 0], [1 << 24, (1 << 24) + 1]] {
        bounded(it, edge, |c, n| c.pools[1].node.cpus = n as u64, "a node's size is out of range");
    }
    let attributes = |c: &mut Card, n| c.pools[1].attributes = vec![name("a"); n];
    bounded(it, [64, 65], attributes, "a pool has more than 64 attributes");
    let reason = |c: &mut Card, n| c.pools[1].guests = Guests::Refused(text(n));
    bounded(it, [1024, 1025], reason, "a reason is longer than 1024 bytes");
}

#[test]
fn an_advert_is_bounded() {
    let it = &(advert(), Advert::check as _);
    bounded(it, [64, 65], |a, n| a.pools = vec![a.pools[0].clone(); n], "an advert is too large");
    bounded(it, [32, 33], |a, n| a.pools[0].steps = vec![a.pools[0].steps[0]; n], "an advert is too large");
}

#[test]
fn a_refusal_is_bounded() {
    let brief = |(rule, reason)| {
        Refusal { rule: text(rule), reason: text(reason), outlook: intertie_protocol::Outlook::Never }
            .is_brief()
    };
    assert_eq!([(64, 2048), (65, 2048), (64, 2049)].map(brief), [true, false, false]);
}

#[test]
fn a_task_is_bounded() {
    let used = codec::encode(&task()).len();
    let reason = "command, environment and output names exceed 256K; send a script instead";
    let pad = |t: &mut Task, n: usize| t.command[1] += &text(n - used);
    bounded(&(task(), Task::check as _), [262_144, 262_145], pad, reason);
}

#[test]
fn a_task_can_be_given_to_exec_and_names_outputs_beneath_its_folder() {
    let verdict = |edit: &dyn Fn(&mut Task)| edited(task(), edit).check().map_err(|error| error.to_string());
    let empty = Err("the command is empty".into());
    assert_eq!(verdict(&|t| t.command.clear()), empty);
    assert_eq!(verdict(&|t| t.command[0].clear()), empty);
    assert_eq!(verdict(&|t| t.command[1].clear()), Ok(()));

    let nul = Err("a command, variable or path holds a NUL byte".into());
    assert_eq!(verdict(&|t| t.command[1].push('\0')), nul);
    assert_eq!(verdict(&|t| t.env[0].0.push('\0')), nul);
    assert_eq!(verdict(&|t| t.env[0].1.push('\0')), nul);
    assert_eq!(verdict(&|t| t.outputs[0].push('\0')), nul);

    for variable in ["", "A=B"] {
        let reason = "a variable's name is empty or holds `=`";
        assert_eq!(verdict(&|t| t.env[0].0 = variable.into()), Err(reason.into()), "{variable:?}");
    }
    for path in [".", "./a", "a/", "a//b", "a..b", "..."] {
        assert_eq!(verdict(&|t| t.outputs.push(path.into())), Ok(()), "{path:?}");
    }
    for path in ["", "/", "/a", "..", "a/../b", "a/.."] {
        let reason = "an output must be a relative path without `..`";
        assert_eq!(verdict(&|t| t.outputs.push(path.into())), Err(reason.into()), "{path:?}");
    }
}

#[test]
fn a_bundle_has_members_that_fit_its_variables() {
    let is_sound = |change: fn(&mut Bundle)| {
        let mut bundle = bundle();
        change(&mut bundle);
        Task { extras: vec![Extra::Bundle(bundle)], ..task() }.check().is_ok()
    };
    assert!(is_sound(|_| ()));
    assert!(!is_sound(|bundle| bundle.members.clear()));
    assert!(!is_sound(|bundle| bundle.members = vec![bundle.members[0].clone(); Bundle::MOST_MEMBERS + 1]));
    assert!(!is_sound(|bundle| bundle.variables[0].push('=')));
    assert!(!is_sound(|bundle| bundle.members[0].values.clear()));
    assert!(!is_sound(|bundle| bundle.members[0].values[0].push('\0')));
    assert!(!is_sound(|bundle| bundle.members[1].command = Some(vec![])));
}
