//! Finds all the files of a model, given one of them, their index or their folder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;

use super::{MAX_HEADER_BYTES, check_count, check_name, gguf, map_file, packed, safetensors};

/// GGUF counts them in 16 bits.
const MAX_SHARDS: usize = u16::MAX as usize;
/// Linux follows no more.
const MAX_LINKS: usize = 40;

/// The files that a model should have, which may be just one. Some may be missing.
pub struct Shards {
    pub folder: PathBuf,
    /// In their order.
    pub names: Vec<PathBuf>,
    /// The shard of each tensor, if there is an index.
    pub weight_map: BTreeMap<String, PathBuf>,
}

impl Shards {
    pub fn find(path: &Path) -> Result<Self> {
        if fs::metadata(path)?.is_dir() { Self::in_folder(path) } else { Self::of_file(path) }
    }

    fn beside(path: &Path, names: Vec<PathBuf>) -> Self {
        Self { folder: folder_of(path).into(), names, weight_map: BTreeMap::new() }
    }

    fn is_complete(&self) -> bool {
        self.names.iter().all(|name| self.folder.join(name).exists())
    }

    /// A link is followed a step at a time, since the other shards may lie beside any step. In Hugging Face's cache
    /// they are beside the link, and its target has a hash for a name.
    fn of_file(path: &Path) -> Result<Self> {
        let file = map_file(path)?;
        let follow = |link: &PathBuf| Some(folder_of(link).join(fs::read_link(link).ok()?));
        let steps = std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS);
        // Whatever is wrong with a header is reported when its tensors are read.
        let split = gguf::split(&file).ok().flatten();
        let mut found: Vec<_> = if path.extension() == Some("json".as_ref()) {
            steps.map(|step| Self::of_index(&step)).try_collect()?
        } else if let Some(split) = split {
            let numbered = steps.filter_map(|step| Self::numbered(&step));
            numbered.filter(|shards| shards.names.len() == split.count).collect()
        } else if gguf::has_magic(&file) || packed::has_magic(&file) {
            Vec::new()
        } else {
            steps.filter_map(|step| Self::indexed(&step).or_else(|| Self::numbered(&step))).collect()
        };
        match (found.is_empty(), split) {
            (false, _) => Ok(found.swap_remove(found.iter().position(Self::is_complete).unwrap_or(0))),
            (true, None) => Ok(Self::beside(path, vec![name_of(path).into()])),
            (true, Some(gguf::Split { number, count, .. })) => bail!(
                "it is shard {number} of {count}, and the others cannot be found since its name does not end in \
                 -{number:05}-of-{count:05}.gguf"
            ),
        }
    }

    fn of_index(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, PathBuf>,
        }
        let json = map_file(path)?;
        ensure!(json.len() <= MAX_HEADER_BYTES, "it is an index of over 100 MB");
        safetensors::check_values(&json)?;
        let Index { weight_map } = serde_json::from_slice(&json).context("it is not an index of safetensors shards")?;
        check_count(weight_map.len())?;
        weight_map.keys().try_for_each(check_name)?;
        let names = weight_map.values().sorted().dedup().cloned().collect_vec();
        ensure!((1..=MAX_SHARDS).contains(&names.len()), "it lists no shards, or more than {MAX_SHARDS}");
        for name in &names {
            check_name(name.as_os_str().as_encoded_bytes())?;
            let stays_inside = name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            ensure!(stays_inside, "it lists the shard {}, which is outside its folder", name.display());
        }
        Ok(Self { weight_map, ..Self::beside(path, names) })
    }

    /// Those of an index that lies beside this file, and lists it among others.
    fn indexed(path: &Path) -> Option<Self> {
        let indexes = entries(folder_of(path)).ok()?.into_iter().filter(|entry| is_index(entry));
        let mut listed = indexes.filter_map(|index| Self::of_index(&index).ok());
        listed.find(|shards| shards.names.len() > 1 && shards.has(path))
    }

    fn has(&self, path: &Path) -> bool {
        self.names.iter().any(|name| name_of(name) == name_of(path))
    }

    /// Those that a name such as `model-00002-of-00003.safetensors` implies.
    fn numbered(path: &Path) -> Option<Self> {
        let (before, after) = name_of(path).to_str()?.rsplit_once("-of-")?;
        let stem = before.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &before[stem.len()..];
        let count: usize = after.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        (digits.parse::<usize>().ok()? <= count && count <= MAX_SHARDS).then_some(())?;

        let name = |number: usize, width: usize| PathBuf::from(format!("{stem}{number:0width$}-of-{after}"));
        let exists = |number, width| folder_of(path).join(name(number, width)).symlink_metadata().is_ok();
        // `10-of-12` does not say whether the first is `1` or `01`.
        let width = if !digits.starts_with('0') && exists(1, 1) { 1 } else { digits.len() };
        // Writers that count from 0 end either before the count or on it.
        let numbers = if exists(0, width) { 0..count + usize::from(exists(count, width)) } else { 1..count + 1 };
        Some(Self::beside(path, numbers.map(|number| name(number, width)).collect()))
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        let entries = entries(folder)?;
        let has_extension = |path: &Path, wanted| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(wanted));
        let mut files = entries
            .iter()
            .filter(|path| has_extension(path, "gguf") || has_extension(path, "safetensors"))
            .collect_vec();
        // A vision projector goes with a model, and is not another.
        if files.iter().any(|path| !is_named(path, "mmproj")) {
            files.retain(|path| !is_named(path, "mmproj"));
        }
        // Hugging Face's loaders take the model of this name, beside which may lie an adapter or a second copy.
        let usual = ["model.safetensors", "model.safetensors.index.json"].map(|name| folder.join(name));
        if let Some(usual) = usual.iter().find(|path| entries.contains(*path)) {
            files.retain(|path| !has_extension(path, "safetensors"));
            files.push(usual);
        }
        if files.is_empty() {
            files.extend(entries.iter().filter(|path| is_index(path)));
        }

        let mut models: Vec<(&Path, Self)> = Vec::new();
        // A link with no target is a download that has not finished, which its model will report as a missing shard.
        for path in files.into_iter().sorted_by_key(|path| !path.exists()) {
            if !models.iter().any(|(_, shards)| shards.has(path)) {
                let shards = Self::of_file(path).with_context(|| format!("bad file {}", name_of(path).display()))?;
                models.push((path, shards));
            }
        }
        let names = models.iter().map(|(path, _)| name_of(path).display()).join(", ");
        ensure!(models.len() < 2, "the folder holds {} models; name one of them: {names}", models.len());
        Ok(models.pop().context("the folder holds no .gguf or .safetensors file")?.1)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

fn name_of(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

fn is_named(path: &Path, part: &str) -> bool {
    name_of(path).to_string_lossy().contains(part)
}

/// A variant's name comes before the extension, as in `model.safetensors.index.fp16.json`.
fn is_index(path: &Path) -> bool {
    is_named(path, ".safetensors.index.") && path.extension() == Some("json".as_ref())
}

/// What a folder holds, without other folders and without hidden files, such as those in which macOS keeps attributes.
fn entries(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let paths = fs::read_dir(folder)?.map_ok(|entry| entry.path());
    Ok(paths.filter_ok(|path| !name_of(path).as_encoded_bytes().starts_with(b".") && !path.is_dir()).try_collect()?)
}
