//! What is in the site's folder: the config, the keys and the store.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;

use super::{Finding, Patient};
use crate::cli::maintenance::check_store;
use crate::config::Loaded;
use crate::tokens::issued::SiteTokens;

pub(super) fn config(patient: &Patient, loaded: &Result<Loaded>) -> Finding {
    let path = patient.folder.config();
    let version = match loaded {
        Ok(loaded) => loaded.version(),
        Err(error) => {
            return Finding::failed(format!("{error:#}"), "mend it, and run `intertie policy check`");
        }
    };
    if let Some(open) = [&path, patient.folder.path()].into_iter().find(|path| mode(path) & 0o002 != 0) {
        return Finding::failed(format!("anyone can change {}", open.display()), chmod("o-w", open));
    }
    match &patient.status {
        Some(status) if status.policy.version != version => Finding::warning(
            format!("site.toml is version {version}, and {} is in force", status.policy.version),
            "`intertie policy check` shows how they differ, and `intertie policy reload` puts it in force",
        ),
        _ => Finding::ok(format!("{} is valid", path.display())),
    }
}

fn mode(path: &Path) -> u32 {
    path.metadata().map_or(0, |file| file.mode())
}

fn chmod(change: &str, path: &Path) -> String {
    format!("chmod {change} '{}'", path.display().to_string().replace('\'', r"'\''"))
}

fn replacing(secret: &Path) -> &'static str {
    match secret.file_name().and_then(|name| name.to_str()) {
        Some("working.key") => "`intertie key revoke`",
        Some("api.key") => "delete api.pem, and run `intertie policy reload`",
        Some("root.key") => "make a new site, and have partners end their agreements with this one",
        Some("vo.key") => "move the users of the site's own VO to a new one",
        Some("store") => "dissolve the VOs that were made here, and make them anew",
        Some("keys") => "replace each key in it that was open too",
        _ => "get a new key and certificate",
    }
}

pub(super) fn keys(Patient { folder, .. }: &Patient) -> Vec<Finding> {
    let owner = folder.keys().metadata().map(|keys| keys.uid()).ok();
    let files = folder.keys().read_dir().into_iter().flatten().flatten().map(|file| file.path());
    let secrets = files.filter(|path| path.extension().is_some_and(|kind| kind == "key" || kind == "pem"));
    // The store holds the keys of the VOs that are kept here.
    let all: Vec<_> = [folder.keys(), folder.store()].into_iter().chain(secrets).collect();
    let open = all.iter().filter(|path| mode(path) & 0o077 != 0).map(|path| {
        let remedy = format!("{}; if it may have been read, {}", chmod("go-rwx", path), replacing(path));
        Finding::failed(
            format!("{} is open to other users, with mode {:o}", path.display(), mode(path) & 0o777),
            remedy,
        )
    });
    let foreign =
        all.iter().filter(|path| path.metadata().is_ok_and(|file| Some(file.uid()) != owner)).map(|path| {
            Finding::failed(
                format!("{} has another owner than keys/", path.display()),
                "give it to the daemon's user with chown",
            )
        });
    let unusable = folder.identity().err().map(|error| {
        Finding::failed(
            format!("{error:#}"),
            "put keys/ back from your copy, or make a working key with `intertie key rotate`",
        )
    });
    let tokens = SiteTokens::open(folder).err().map(|error| {
        Finding::failed(format!("{error:#}"), "mend it or delete it; the daemon does not start with it")
    });
    Finding::all_or(
        open.chain(foreign).chain(unusable).chain(tokens),
        "they are sound, and closed to other users",
    )
}

pub(super) fn store(patient: &Patient) -> Vec<Finding> {
    let low = intertie_host::disk::Disk::of(patient.folder.path()).is_low().then(|| {
        let remedy = "make room, as with `intertie store archive --before 90d` and moving archive/ away";
        Finding::failed("its disk is nearly full, so the site takes nothing new", remedy)
    });
    let behind = patient.status.iter().filter(|status| !status.recovering.is_empty()).map(|status| {
        let finding = format!("it has yet to catch up with {}", status.recovering.join(", "));
        Finding::warning(
            finding,
            "it does once they connect; end the agreement with one that is gone for good",
        )
    });
    match check_store(&patient.client) {
        Ok(view) => {
            Finding::all_or(low.into_iter().chain(behind), format!("it is sound; records: {}", view.records))
        }
        Err(error) => {
            let remedy =
                "if it is damaged, stop the daemon and run `intertie restore BACKUP` or `--from-partners`";
            low.into_iter().chain([Finding::failed(format!("{error:#}"), remedy)]).collect()
        }
    }
}
