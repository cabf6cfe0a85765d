//! A model's files, mapped and read as one.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use memmap2::Mmap;

use super::shards::Shards;
use super::{Architecture, Contents, Tensor, check_count, gguf, map_file};

/// A file, or all the shards of a model. They are mapped into memory, and must not change while they are.
pub struct ModelFile {
    shards: Shards,
    /// One for each shard, so at least one.
    files: Vec<Arc<Mmap>>,
}

impl ModelFile {
    /// Maps a model, given its file, any of its shards, their safetensors index, or a folder that holds no other.
    pub fn open(path: &Path) -> Result<Self> {
        let shards = Shards::find(path)?;
        let open = |name: &Path| {
            let path = shards.folder.join(name);
            ensure!(path.try_exists().unwrap_or(true), "its shard {} is missing", name.display());
            map_file(&path).map(Arc::new).with_context(|| format!("cannot read {}", name.display()))
        };
        let files = shards.names.iter().map(|name| open(name)).try_collect()?;
        Ok(Self { shards, files })
    }

    /// The files that it has mapped.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.shards.names.iter().map(|name| self.shards.folder.join(name))
    }

    /// Whether it starts as a GGUF file does.
    pub fn is_gguf(&self) -> bool {
        gguf::has_magic(&self.files[0])
    }

    /// The [`tensors`](super::tensors) of each shard in turn.
    pub fn tensors(&self) -> Result<(Vec<Tensor<'_>>, Architecture)> {
        self.contents().map(Contents::into_tensors)
    }

    /// The entries of each shard in turn, and the model's metadata.
    pub fn contents(&self) -> Result<Contents<'_>> {
        if self.files.len() > 1 || !self.shards.weight_map.is_empty() {
            return self.joined();
        }
        let mut contents = Contents::read(&self.files[0])?;
        contents.entries.iter_mut().for_each(|entry| entry.map = Some(&self.files[0]));
        Ok(contents)
    }

    fn joined(&self) -> Result<Contents<'_>> {
        let (Shards { names, weight_map, .. }, split) = (&self.shards, gguf::split(&self.files[0]).ok().flatten());
        let (mut all, mut seen, mut metadata) = (Vec::new(), HashSet::new(), None);
        for (index, (name, file)) in names.iter().zip(&self.files).enumerate() {
            let read = match split {
                Some(first) => gguf::read_shard(file, first, index + 1),
                None => Contents::read(file),
            };
            let shard = read.with_context(|| format!("bad shard {}", name.display()))?;
            ensure!(!shard.is_packed(), "its shard {} is a packed file, which is a whole model", name.display());
            // Only the first shard has the model's metadata.
            metadata.get_or_insert(shard.metadata);
            for entry in shard.entries {
                let tensor = &entry.tensor.name;
                // Where two shards have a copy of a tensor, the index says which counts.
                if weight_map.get(tensor).is_none_or(|own| own == name) {
                    ensure!(seen.insert(tensor.clone()), "the tensor {tensor} is in more than one shard");
                    all.push(entry);
                }
            }
            check_count(all.len())?;
        }
        for (tensor, name) in weight_map {
            ensure!(
                seen.contains(tensor),
                "its shard {} lacks the tensor {tensor}, which the index lists",
                name.display()
            );
        }
        let promised = split.and_then(|split| split.tensors).unwrap_or(all.len());
        ensure!(all.len() == promised, "its shards hold {} tensors, and their headers promise {promised}", all.len());
        Ok(Contents { entries: all, metadata: metadata.context("it has no shards")? })
    }
}
