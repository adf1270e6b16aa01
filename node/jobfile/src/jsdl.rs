//! JSDL 1.0 (OGF GFD.136). Elements may come in any order, and those of other vendors are passed over.

mod application;
mod clauses;
mod limits;
mod range;
mod resources;
mod staging;
mod sweep;
mod xml;
mod xpath;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use intertie_slurm_syntax::text::quoted;

use self::sweep::Sweeps;
use self::xml::{Document, Node};
use super::{Described, Fault, fault};

pub(super) struct Definition {
    path: String,
    document: Document,
    root: usize,
    description: usize,
    sweeps: Sweeps,
    /// The resources that were last worked out. They are the costliest part of a job to read, and most sweeps leave
    /// them alone.
    solved: RefCell<Option<clauses::Solved>>,
    /// The notes that have been made so far, which are kept so that the jobs of a sweep share them.
    notes: RefCell<BTreeMap<(usize, String), Arc<str>>>,
}

/// One job while it is read.
struct Reading<'a> {
    of: &'a Definition,
    job: Described,
}

impl Definition {
    pub(super) fn read(path: &str, text: &str) -> Result<Self, Fault> {
        let document = Document::parse(text)?;
        let unswept = BTreeMap::new();
        let top = document.root(&unswept);
        let mut roots = top
            .descendants()
            .filter(|node| node.name() == "JobDefinition")
            .take(2)
            .collect::<Vec<_>>()
            .into_iter();
        let Some(root) = roots.next() else {
            return fault(top.line(), format!("this is <{}>, and JSDL is a <JobDefinition>", top.name()));
        };
        if let Some(second) = roots.next() {
            return fault(second.line(), "this is a second <JobDefinition>; give each its own file");
        }
        let Some(description) = root.only("JobDescription")? else {
            return fault(root.line(), "<JobDefinition> has no <JobDescription> in JSDL's namespace");
        };
        let (sweeps, root, description) =
            (Sweeps::read(root, description)?, root.index(), description.index());
        drop(roots);
        Ok(Self {
            path: path.into(),
            document,
            root,
            description,
            sweeps,
            solved: RefCell::default(),
            notes: RefCell::default(),
        })
    }

    pub(super) fn count(&self) -> usize {
        self.sweeps.count() as usize
    }

    pub(super) fn job(&self, index: usize) -> Result<Described, Fault> {
        let swept = self.sweeps.values(index as u64);
        let description = self.document.root(&swept).at(self.description);
        let mut reading = Reading { of: self, job: Described::default() };
        for line in &self.sweeps.over_files {
            reading.refuse_at(
                *line,
                "FileSweep: the contents of files are not swept; pass the value as an argument".into(),
            );
        }
        reading.pass_over(description.at(self.root), "JobDescription Sweep");
        reading.pass_over(description, "JobIdentification Application Resources DataStaging");
        if let Some(identification) = description.only("JobIdentification")? {
            reading.job.name = identification
                .only("JobName")?
                .map(|name| name.text().into())
                .filter(|name: &String| !name.is_empty());
            if let Some(project) = identification.all("JobProject").find(|project| !project.text().is_empty())
            {
                reading.warn(project, "is ignored: --vo says whose job it is");
            }
        }
        let application = reading.application(description)?;
        reading.resources(description, &application)?;
        reading.stage(description, &application)?;
        reading.command(application);
        Ok(reading.job)
    }
}

impl Reading<'_> {
    const MOST_NOTES: usize = 100;

    fn note(&self, line: usize, text: String) -> Arc<str> {
        let mut notes = self.of.notes.borrow_mut();
        notes
            .entry((line, text))
            .or_insert_with_key(|(_, text)| format!("{}:{line}: {text}", self.of.path).into())
            .clone()
    }

    fn warn(&mut self, node: Node, text: &str) {
        if self.job.warnings.len() < Self::MOST_NOTES {
            self.job.warnings.push(self.note(node.line(), format!("{} {text}", node.name())));
        }
    }

    fn refuse_at(&mut self, line: usize, text: String) {
        if self.job.refusals.len() < Self::MOST_NOTES {
            self.job.refusals.push(self.note(line, text));
        }
    }

    fn refuse(&mut self, node: Node, why: &str) {
        self.refuse_at(node.line(), format!("{} cannot be honoured: {why}", node.name()));
    }

    /// Deals with the children that are not among the `known` names.
    fn pass_over(&mut self, node: Node, known: &str) {
        if !node.text().is_empty() {
            self.refuse(node, &format!("{} belongs in one of its elements: {known}", quoted(node.text())));
        }
        for child in node.children() {
            if child.is_foreign() && known.split(' ').any(|name| name == child.name()) {
                self.refuse(child, "it is in a namespace that is not JSDL's; mend its prefix");
            } else if child.is_foreign() {
                self.warn(child, "is ignored: it is another vendor's extension");
            } else if !known.split(' ').any(|name| name == child.name()) {
                self.refuse(child, &format!("<{}> has no element {}", node.name(), quoted(child.name())));
            }
        }
    }
}
