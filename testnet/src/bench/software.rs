//! Folders that jobs bring: sending one over a long link, sending one again after a change, and sharing one among many tasks.
//! And starting a job in an image.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::bed::Bed;
use super::figure::Figure;
use super::{Size, loopback_bytes, seconds};

const MEGABYTE: usize = 1_000_000;

fn noise(rng: &mut fastrand::Rng, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    rng.fill(&mut noise);
    noise
}

/// Gives the bytes that rsync has exchanged. It compares files in parts, as it does between two machines.
fn rsync(from: &Path, to: &Path) -> Result<f64> {
    let said = Command::new("rsync")
        .args(["-a", "--no-whole-file", "--stats", "--no-human-readable"])
        .arg(from)
        .arg(to)
        .output()?;
    ensure!(said.status.success(), "rsync has failed: {}", String::from_utf8_lossy(&said.stderr));
    let said = String::from_utf8(said.stdout)?;
    let totals = said.lines().filter_map(|line| line.strip_prefix("Total bytes ")?.split(": ").nth(1));
    Ok(totals.map(str::parse::<f64>).sum::<Result<_, _>>()?)
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    (!values.is_empty()).then(|| super::median(&mut values))
}

/// Fills a folder with 250 MB that cannot be compressed: 2,999 files of 50 kB, and the file `largest`, whose content it gives.
fn fill(folder: &Path, size: Size, rng: &mut fastrand::Rng) -> Result<Vec<u8>> {
    for index in 1..size.of(3000) {
        fs::create_dir_all(folder.join((index / 100).to_string()))?;
        fs::write(folder.join(format!("{}/{index}", index / 100)), noise(rng, 50_000))?;
    }
    let largest = noise(rng, size.of(100 * MEGABYTE));
    fs::write(folder.join("largest"), &largest)?;
    Ok(largest)
}

/// The link has a round trip of 100 ms, and carries 100 Mbit/s.
fn first(size: Size) -> Result<Vec<Figure>> {
    if fs::File::options().write(true).open("/dev/net/tun").is_err() || !rustix::process::geteuid().is_root()
    {
        eprintln!("skipped: the long link needs root and /dev/net/tun");
        return Ok(vec![]);
    }
    let dir = tempfile::tempdir()?;
    let folder = dir.path().join("set");
    let bytes = fill(&folder, size, &mut fastrand::Rng::with_seed(3))?.len() + (size.of(3000) - 1) * 50_000;
    let said = Command::new("unshare")
        .args([
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "python3",
            "-c",
            include_str!("far_link.py"),
        ])
        .args([std::env::current_exe()?, folder, bytes.to_string().into()])
        .env("XDG_CACHE_HOME", dir.path().join("hashes"))
        .current_dir(&dir)
        .output()?;
    ensure!(said.status.success(), "the long link has failed: {}", String::from_utf8_lossy(&said.stderr));
    let said = String::from_utf8(said.stdout)?;
    let (own, theirs) = said.trim().split_once(' ').context("the long link has given no times")?;
    let rate = |seconds: &str| seconds.parse::<f64>().map(|seconds| bytes as f64 / 1e6 / seconds);
    let figure = Figure::new("the first sending of 250 MB, over a round trip of 100 ms", rate(own)?, "MB/s");
    Ok(vec![figure.beside("plain TCP", rate(theirs)?).ratio_at_least(0.8)])
}

/// `flag` is `--with` or `--input`.
fn again(size: Size, flag: &str) -> Result<Vec<Figure>> {
    let (bed, mut rng) = (Bed::pair(2)?, fastrand::Rng::with_seed(1));
    let (folder, copy) = (bed.dir().join("set"), bed.dir().join("copy"));
    let mut largest = fill(&folder, size, &mut rng)?;
    let named = folder.display().to_string();
    let run = || bed.home().text(&["run", "--at", "partner", flag, &named, "--", "true"]).map(drop);
    // A file that has only just been written is hashed each time.
    std::thread::sleep(std::time::Duration::from_secs(3));
    run()?;
    let has_rsync = rsync(&folder, &copy)
        .inspect_err(|error| eprintln!("skipped: the comparison needs rsync ({error})"))
        .is_ok();
    let [mut bytes, mut times, mut their_bytes, mut their_times] = <[Vec<f64>; 4]>::default();
    for _ in 0..size.of(5) {
        let at = rng.usize(..largest.len());
        largest.splice(at..at, *b"one more line\n");
        fs::write(folder.join("largest"), &largest)?;
        // Neither is to wait for the other's files to reach the disk.
        rustix::fs::sync();
        let before = loopback_bytes()?;
        times.push(seconds(run)?);
        bytes.push((loopback_bytes()? - before) / 1e3);
        if has_rsync {
            their_times.push(seconds(|| rsync(&folder, &copy).map(|sent| their_bytes.push(sent / 1e3)))?);
        }
    }
    let own = |what: String, values, unit| {
        Ok::<_, anyhow::Error>(Figure::new(what, median(values).context("nothing was run")?, unit))
    };
    Ok(vec![
        own(format!("sent after an insertion in 250 MB of {flag}"), bytes, "kB")?
            .beside("rsync", median(their_bytes))
            .under(1000.0),
        own(format!("until that job with {flag} has run at a partner"), times, "s")?
            .beside("rsync", median(their_times))
            .ratio_at_most(2.0),
    ])
}

/// The megabytes that a folder takes, with a file of several names counted once.
fn megabytes_in(folder: &Path) -> Result<f64> {
    let said = String::from_utf8(Command::new("du").args(["-s", "-B1"]).arg(folder).output()?.stdout)?;
    Ok(said.split_whitespace().next().context("du has said nothing")?.parse::<f64>()? / 1e6)
}

/// Each task reads the end of the data, and lasts long enough that the sites' folders can be measured while many run.
fn shared(size: Size, flag: &str) -> Result<Vec<Figure>> {
    let (bed, bytes) = (Bed::pair(50)?, size.of(200 * MEGABYTE));
    let folder = bed.dir().join("set");
    fs::create_dir(&folder)?;
    fs::write(folder.join("data"), noise(&mut fastrand::Rng::with_seed(2), bytes))?;
    let (named, indices) = (folder.display().to_string(), format!("1-{}", size.of(200)));
    let flags = ["submit", "--parsable", "--at", "partner", "--array", &indices, flag, &named];
    let seen = if flag == "--with" { &named } else { "set" };
    let array = bed
        .home()
        .text(&[&flags[..], &["--", "sh", "-c", "tail -c 1 \"$0/data\" && sleep 1", seen]].concat())?;
    let mut most = 0f64;
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| bed.home().text(&["job", "wait", array.trim()]));
        while !waiting.is_finished() {
            most = bed
                .sites
                .iter()
                .try_fold(most, |most, site| megabytes_in(&site.dir).map(|now| most.max(now)))?;
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        waiting.join().expect("waiting does not panic")
    })?;
    let figure =
        Figure::new(format!("the fuller site's folder while 200 tasks share 200 MB of {flag}"), most, "MB");
    Ok(vec![figure.beside("the data", bytes as f64 / 1e6).ratio_at_most(1.1)])
}

/// The image has only a static busybox. runc needs root.
fn image(size: Size) -> Result<Vec<Figure>> {
    const BUILD: &str = "umoci init --layout layout; umoci new --image layout:one; mkdir bin; cp /bin/busybox bin/true; \
        umoci insert --image layout:one bin /bin; umoci config --image layout:one --config.cmd /bin/true; \
        umoci unpack --image layout:one bundle; sed -i 's/\"terminal\": true/\"terminal\": false/' bundle/config.json";
    let bed = Bed::pair(2)?;
    let run = |words: &[&str]| {
        let said = Command::new(words[0]).args(&words[1..]).current_dir(bed.dir()).output()?;
        ensure!(said.status.success(), "{}", String::from_utf8_lossy(&said.stderr).trim());
        Ok(())
    };
    let name = format!("intertie-bench-{}", std::process::id());
    let in_runc = || run(&["runc", "--root", "state", "run", "--bundle", "bundle", &name]);
    if let Err(error) = run(&["sh", "-ec", BUILD]).and_then(|()| in_runc()) {
        eprintln!("skipped: the image needs root, umoci, busybox-static and runc ({error})");
        return Ok(vec![]);
    }
    let named = format!("oci:{}/layout:one", bed.dir().display());
    let at_partner = || bed.home().text(&["run", "--at", "partner", "--image", &named]);
    at_partner()?;
    let [own, theirs] = [
        super::median_of(size.of(50), || seconds(at_partner))?,
        super::median_of(size.of(50), || seconds(in_runc))?,
    ];
    Ok(vec![
        Figure::new("a whole `run` in a cached image at a partner", own * 1e3, "ms")
            .beside("runc run", theirs * 1e3)
            .ratio_at_most(1.0),
    ])
}

pub(super) fn run(size: Size) -> Result<Vec<Figure>> {
    let mut figures = first(size)?;
    for flag in ["--with", "--input"] {
        figures.extend(again(size, flag)?.into_iter().chain(shared(size, flag)?));
    }
    Ok(figures.into_iter().chain(image(size)?).collect())
}
