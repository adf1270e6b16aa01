use std::collections::BTreeMap;

use intertie_core::{Job, JobState, Record, Request, Role, StoreReader};
use intertie_policy::Demand;
use intertie_protocol::{Hash, JobId, SiteId, Span, Task, Time, VoId};

use super::Store;
use crate::backup;
use crate::format::tests::sample;

/// Makes a job. Several such jobs share an order or have ids that begin alike, and some are larger than a piece or a pack.
fn job(number: u8, rng: &mut fastrand::Rng) -> Job {
    let mut id = Hash::of(&[number]).0;
    id[..usize::from(number % 7)].fill(7);
    let size = [10, 10, 3000, 9000, 60_000][rng.usize(..5)];
    Job {
        is_held: false,
        batch_id: None,
        is_left_in_slurm: false,
        last_words: String::new(),
        grouping: intertie_core::Grouping::Alone,
        unmet: vec![],
        lacks_results: false,
        evictions: 0,
        is_resuming: false,
        own_inputs: None,
        id: JobId(id),
        order: u64::from(number / 2),
        submitted: Time(0),
        request: Request::simple(VoId([0; 32]), "/vo".into(), Demand::new(1, 1, None, 0), Span(1000)),
        task: Task::default().into(),
        state: if rng.u8(..4) == 0 { JobState::Waiting } else { JobState::Done(Time(rng.u64(..1000))) },
        wait_until: Time(0),
        cancelled: false,
        attempt: None,
        setbacks: 0,
        note: std::iter::repeat_with(|| rng.alphanumeric()).take(size).collect(),
        role: Role::Single,
        is_doubted: false,
    }
}

#[test]
fn packed_or_loose_the_store_reads_as_a_map_would() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (store, mut model) = (Store::create(&folder.path().join("store")).unwrap(), BTreeMap::new());
    for _ in 0..40 {
        let jobs: Vec<_> = (0..rng.usize(1..8)).map(|_| job(rng.u8(..100), &mut rng)).collect();
        store.apply(&jobs.iter().cloned().map(Record::Job).collect::<Vec<_>>()).unwrap();
        model.extend(jobs.into_iter().map(|job| ((job.order, job.id), job)));
        let gone: Vec<_> = model.extract_if(.., |_, job| !job.is_live() && rng.u8(..30) == 0).collect();
        let gone: Vec<_> = gone.into_iter().map(|(_, job)| Record::Job(job)).collect();
        assert!(store.remove(Job::KIND, gone.clone()) == gone);

        let all: Vec<_> = model.values().cloned().map(Record::Job).collect();
        let rows: Vec<_> = store.page(Job::KIND, &[]).collect();
        assert!(rows.iter().map(|row| &row.1).eq(&all));
        let middle = rng.usize(..rows.len());
        assert!(store.page(Job::KIND, &rows[middle].0).eq(rows[middle + 1..].iter().cloned()));
        assert!(store.page_back(Job::KIND, &[]).eq(rows.iter().rev().cloned()));
        assert!(store.page_back(Job::KIND, &rows[middle].0).eq(rows[..middle].iter().rev().cloned()));
    }
    store.sync().unwrap();
    assert!(super::packs::read_index(&store.db).unwrap() == store.read().index);
    for number in 0..100 {
        let wanted = job(number, &mut rng);
        assert!(store.job(wanted.id).as_ref() == model.get(&(wanted.order, wanted.id)));
        let digits = &wanted.id.to_string()[..[2, 5, 13, 64][usize::from(number / 8 % 4)]];
        let matching: Vec<_> = model.keys().filter(|(_, id)| id.to_string().starts_with(digits)).collect();
        let found = store.complete(Job::KIND, digits, |_| true);
        assert_eq!(found.len(), matching.len().min(2), "{digits}");
        assert!(found.iter().all(|id| matching.iter().any(|(_, other)| other.0 == *id)));
    }

    let (recent, is_partial) = store.recent_page(Job::KIND, &[], 10);
    let recent: Vec<_> = recent.map(|(_, record)| record).collect();
    let is_listed = |job: &Job| recent.contains(&Record::Job(job.clone()));
    assert!(is_partial && recent.len() < model.len());
    assert!(model.values().rev().enumerate().all(|(age, job)| is_listed(job) || age >= 10 && !job.is_live()));
    assert_eq!(store.check().unwrap(), model.len() as u64);
    assert_eq!(store.live_records().unwrap().len(), model.values().filter(|job| job.is_live()).count());
}

#[test]
fn a_record_of_every_kind_comes_back_from_the_store_and_from_a_backup() {
    let folder = tempfile::tempdir().unwrap();
    let (store, site) = (Store::create(&folder.path().join("store")).unwrap(), SiteId([1; 32]));
    let mut expected = BTreeMap::new();
    // The store drops a hosted reservation that is over.
    for record in sample::of_format_2().into_iter().filter(|one| one.is_live() || one.key().0 != b'n') {
        store.apply(std::slice::from_ref(&record)).unwrap();
        expected.insert(record.key(), record);
        let stored = store.records().map(Result::unwrap).map(|record| (record.key(), record));
        assert_eq!(stored.collect::<BTreeMap<_, _>>(), expected);
    }
    let (mut file, mut restored) = (Vec::new(), BTreeMap::new());
    store.back_up(site, Time(0), &mut file).unwrap();
    let take = |record: Record| {
        restored.insert(record.key(), record);
        Ok(())
    };
    backup::read(&file[..], site, take).unwrap();
    assert_eq!(restored, expected);
}
