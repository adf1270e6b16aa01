//! Inputs, outputs and the output limit.

use std::fs;
use std::io::Read;

use intertie_protocol::Ending;
use intertie_runner::order::Order;
use tar::{Archive, EntryType, Header};

use super::{Finished, Site, contract, shell};

/// One tar entry, with none of the checks that a tar writer makes.
fn entry(kind: EntryType, name: &str, mode: u32, content: &[u8]) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    if kind.is_symlink() || kind.is_hard_link() {
        header.as_old_mut().linkname[..11].copy_from_slice(b"/etc/passwd");
    }
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(content.len() as u64);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), content].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

async fn with_inputs(site: &Site, archive: &[u8], order: Order) -> Finished {
    let path = site.path().join(contract().short());
    fs::write(&path, archive).expect("an archive");
    site.run(Order { inputs: Some(path), ..order }).await
}

fn with_outputs(names: &[&str], order: Order) -> Order {
    Order { outputs: names.iter().map(ToString::to_string).collect(), ..order }
}

/// `name mode content` for each entry, sorted.
fn listing(job: &Finished) -> Vec<String> {
    let describe = |mut entry: tar::Entry<'_, &[u8]>| -> std::io::Result<_> {
        let mut content = String::new();
        entry.read_to_string(&mut content)?;
        content.extend(entry.link_name()?.map(|target| format!("-> {}", target.display())));
        Ok(format!("{} {:o} {content}", entry.path()?.display(), entry.header().mode()?).trim().to_owned())
    };
    let mut archive = Archive::new(&job.outputs[..]);
    let lines = archive.entries().and_then(|all| all.map(|entry| describe(entry?)).collect());
    let mut lines: Vec<String> = lines.expect("a whole archive");
    lines.sort();
    lines
}

#[tokio::test]
async fn inputs_arrive_with_their_modes_and_belong_to_the_job() {
    let site = Site::new();
    let archive = [
        entry(EntryType::Directory, "./data/", 0o750, b""),
        entry(EntryType::Regular, "./data/numbers", 0o440, b"1 2 3\n"),
        entry(
            EntryType::Regular,
            "bin/run",
            0o6755,
            b"#!/bin/sh\ncat data/numbers; stat -c %a data data/* $0; rm -r data",
        ),
    ];
    for sandbox in site.modes().await {
        let order = Order { command: vec!["bin/run".into()], ..shell("", sandbox) };
        assert_eq!(with_inputs(&site, &archive.concat(), order).await.succeeded(), "1 2 3\n750\n440\n755\n");
    }
}

#[tokio::test]
async fn a_bad_archive_fails_the_job_before_its_command() {
    let site = Site::new();
    let escaped = site.path().join("escaped");
    let file = |name: &str| entry(EntryType::Regular, name, 0o644, &[b'x'; 2000]);
    let endless_name = [entry(EntryType::GNULongName, "././@LongLink", 0, &vec![b'a'; 1 << 20]), file("a")];
    for sandbox in site.modes().await {
        for (archive, words) in [
            (file("../../../../escaped"), "leads out"),
            (file(escaped.to_str().unwrap()), "leads out"),
            ([entry(EntryType::Symlink, "link", 0o777, b""), file("link/x")].concat(), "behind a link"),
            (entry(EntryType::Link, "link", 0o777, b""), "neither"),
            (entry(EntryType::Fifo, "fifo", 0o777, b""), "neither"),
            (file("cut")[..1000].to_vec(), "ends within"),
            (endless_name.concat(), "too long"),
            (vec![b'?'; 3000], "cannot unpack"),
        ] {
            let job = with_inputs(&site, &archive, shell("echo ran", sandbox)).await;
            assert_eq!(job.ended(Ending::Exited(126)).notes(words).stdout, "");
        }
        let absent = Order { inputs: Some(site.path().join("absent")), ..shell("true", sandbox) };
        site.run(absent).await.ended(Ending::NotStarted).notes("could not open the inputs");
    }
    assert!(!escaped.exists());
}

#[tokio::test]
async fn named_outputs_come_back_once_each_even_from_a_failed_job() {
    let site = Site::new();
    let long = "n".repeat(200);
    let script =
        format!("mkdir -p d/e; echo 1 > d/e/f; echo 2 > a; chmod 4711 a; ln a b; echo 3 > {long}; exit 1");
    for sandbox in site.modes().await {
        let job = site.run(with_outputs(&["./a", "a", "d/", "d/e/f", &long], shell(&script, sandbox))).await;
        assert_eq!(job.ended(Ending::Exited(1)).outcome.note, "left behind: \"b\"");
        assert_eq!(listing(&job), ["a 711 2", "d 755", "d/e 755", "d/e/f 644 1", &format!("{long} 644 3")]);
        let everything = site.run(with_outputs(&["."], shell("echo 1 > a", sandbox))).await;
        assert_eq!(listing(&everything), ["a 644 1"]);
    }
}

#[tokio::test]
async fn outputs_that_are_not_the_jobs_own_files_are_left_out_and_named() {
    let site = Site::new();
    fs::write(site.path().join("secret"), "secret").unwrap();
    let script =
        "echo 1 > good; mkdir d; ln -s /etc/passwd link; ln -s /etc via; ln -s /etc d/inner; mkfifo fifo";
    let bad = ["via/passwd", "fifo", "absent", "d/absent", "/etc/passwd", "../../claim"];
    for sandbox in site.modes().await {
        let job = site
            .run(with_outputs(&[&bad[..], &["good", "d", "link"]].concat(), shell(script, sandbox)))
            .await;
        job.succeeded();
        assert_eq!(listing(&job), ["d 755", "d/inner 777 -> /etc", "good 644 1", "link 777 -> /etc/passwd"]);
        for name in bad {
            job.notes(&format!("{name:?}"));
        }
    }
    let job = site.run(with_outputs(&["hard"], shell("ln ../../../../secret hard", false))).await;
    assert_eq!(job.notes("hard link").outcome.outputs, None);
}

#[tokio::test]
async fn a_note_stays_short_however_much_is_missing() {
    let outputs = (0..5000).map(|number| format!("\u{1}{number}")).collect();
    Site::new().run(Order { outputs, ..shell("true", false) }).await.notes("missing").notes(" more");
}

#[tokio::test]
async fn deep_and_unreadable_folders_are_bounded_and_removed() {
    let site = Site::new();
    let script = "set -e; p=$(printf 'd/%.0s' $(seq 1000)); mkdir -p d keep/in 1/1; touch keep/in/f
        for i in 1 2 3; do mkdir -p n/$p; mv d n/$p; mv n d; done
        ln -s $0 keep/in/link; chmod 0 keep/in keep $TMPDIR";
    fs::create_dir_all(site.path().join("precious/content")).unwrap();
    for sandbox in site.modes().await {
        let mut order = with_outputs(&["d"], shell(script, sandbox));
        order.command.push(site.path().join("precious").display().to_string());
        let job = site.run(order).await;
        job.notes("too deeply").succeeded();
        assert_eq!(listing(&job).len(), 64);
    }
    assert!(site.path().join("precious/content").exists());
}

#[tokio::test]
async fn streams_and_outputs_share_one_limit() {
    let site = Site::new();
    for sandbox in site.modes().await {
        let limited = |script| Order { output_limit: 10_000, ..shell(script, sandbox) };
        site.run(limited("head -c 10000 /dev/zero")).await.succeeded();
        site.run(limited("head -c 10001 /dev/zero")).await.ended(Ending::OutputLimit);
        let flood = site.run(limited("yes >&2 & yes")).await;
        assert_eq!(flood.ended(Ending::OutputLimit).stdout.len() + flood.stderr.len(), 10_000);

        let script = "head -c 5000 /dev/zero | tee big; truncate -s 1G sparse; echo 1 > tiny";
        let job = site.run(with_outputs(&["big", "sparse", "tiny"], limited(script))).await;
        job.ended(Ending::OutputLimit).notes("\"big\"").notes("\"sparse\"");
        assert_eq!(listing(&job), ["tiny 644 1"]);
    }
}

#[tokio::test]
async fn files_may_be_larger_than_the_jobs_memory() {
    let site = Site::new();
    let archive = entry(EntryType::Regular, "large", 0o644, &vec![7; 24 << 20]);
    for sandbox in site.modes().await {
        let mut order = with_outputs(&["large"], shell("true", sandbox));
        (order.amount.memory, order.output_limit) = (16 << 20, 32 << 20);
        let job = with_inputs(&site, &archive, order).await;
        job.succeeded();
        assert!(listing(&job) == [format!("large 644 {}", "\u{7}".repeat(24 << 20))]);
    }
}
