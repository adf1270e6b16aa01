//! The end of what a job has printed.

use std::time::Duration;

use axum::extract::Path;
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use intertie_api_types::jobs::{Bound, JobView};
use maud::{Markup, html};
use tokio::io::AsyncReadExt;

use crate::api::access::Who;
use crate::api::output::{self, Window};
use crate::api::{Failure, Params, State, reader};
use crate::screen::{plain, short};

/// Of each stream, the page shows the last lines within both limits.
const MOST_BYTES: u64 = 16 << 10;
const MOST_LINES: usize = 100;
/// A host that does not answer must not hold up the rest of the job's page.
const READ_WITHIN: Duration = Duration::from_secs(3);

struct Tail {
    text: String,
    /// Whether the job has printed more before this.
    is_cut: bool,
}

impl Tail {
    fn of(bytes: &[u8], is_cut: bool) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let lines: Vec<_> = text.lines().collect();
        // The first line has lost its beginning to the cut, so it is shown only if there is no other.
        let first = lines.len().saturating_sub(MOST_LINES).max(usize::from(is_cut && lines.len() > 1));
        let with_tabs = |line: &&str| line.split('\t').map(plain).collect::<Vec<_>>().join("\t");
        let text = lines[first..].iter().map(with_tabs).collect::<Vec<_>>().join("\n");
        Self { text, is_cut: is_cut || first > 0 }
    }
}

async fn tail(daemon: &State, caller: &Who, job: &str, part: &str) -> Result<Tail, Failure> {
    let from = async |offset| -> Result<Response, Failure> {
        let (file, window) =
            (Path((job.to_owned(), part.to_owned())), Params(Window { offset, follow: false }));
        Ok(output::read(daemon.clone(), caller.clone(), file, window).await?.into_response())
    };
    // Only an answer tells how long the file is, and no more of it is read than its header.
    let mut answer = from(0).await?;
    let length = answer.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let skipped = length.unwrap_or(0_u64).saturating_sub(MOST_BYTES);
    if skipped > 0 {
        drop(answer);
        answer = from(skipped).await?;
    }
    let mut bytes = Vec::new();
    reader(answer.into_body()).take(MOST_BYTES).read_to_end(&mut bytes).await.map_err(Failure::unanswered)?;
    Ok(Tail::of(&bytes, skipped > 0))
}

async fn stream(daemon: &State, caller: &Who, job: &JobView, part: &str, title: &str) -> Markup {
    let late = |_| Err(Failure::unanswered("the site that runs the job does not answer"));
    let tail =
        tokio::time::timeout(READ_WITHIN, tail(daemon, caller, &job.id, part)).await.unwrap_or_else(late);
    let command = html! { code { "intertie job logs " (short(&job.id)) } };
    html! {
        section aria-label=(title) {
            h2 { (title) }
            @match tail {
                Err(failure) => p.faint { "It cannot be shown: " (plain(&failure.1.message)) "." },
                Ok(tail) if tail.text.is_empty() && job.bound != Bound::Portable => p.faint {
                    "The site has none. A home-bound job may print into its user's own files, which " (command) " reads."
                },
                Ok(tail) if tail.text.is_empty() => p.faint { "The job has printed nothing here." },
                Ok(tail) => {
                    @if tail.is_cut { p.faint { "This is only the end; " (command) " prints all." } }
                    pre.card { (tail.text) }
                }
            }
        }
    }
}

/// It is empty for a job that has not started, and for an array, whose tasks each have their own output.
pub(super) async fn both(daemon: &State, caller: &Who, job: &JobView) -> Markup {
    if job.started.is_none() || job.tasks.is_some() {
        return html! {};
    }
    let (output, error) = tokio::join!(
        stream(daemon, caller, job, "stdout", "Standard output"),
        stream(daemon, caller, job, "stderr", "Standard error")
    );
    html! { (output) (error) }
}
