//! The syntax of `TRACT_CPU_ISA`.

use millstone::Error;
use millstone::isa::Feature::*;
use millstone::isa::{Arch, Cpu, Feature, Host, IsaSet};

fn cpu(name: &str) -> Cpu {
    Cpu::named(name).unwrap()
}

fn edited(name: &str, list: &str) -> IsaSet {
    cpu(name).edited(list).unwrap().isa
}

fn removed(name: &str, list: &str) -> Vec<Feature> {
    cpu(name).isa.difference(edited(name, list)).iter().collect()
}

#[test]
fn all_of_tracts_names_work() {
    let names = [
        (Arch::X86_64, "avx avx2 fma f16c avx512f avx512vnni avx512fp16 avx512bf16 avxvnni amx-int8 amx-bf16"),
        (Arch::Aarch64, "fp16 dotprod bf16 sve2 sme sme2 apple-amx neon i8mm sve"),
        (Arch::Arm, "neon"),
        (Arch::Riscv64, "rvv vlen256 zvfh"),
        (Arch::Wasm32, "simd128 relaxed-simd"),
    ];
    for (arch, name) in names.into_iter().flat_map(|(arch, names)| names.split(' ').map(move |name| (arch, name))) {
        let has =
            |list: String| Cpu::baseline(arch).edited(&list).unwrap().isa.iter().any(|feature| feature.name() == name);
        assert!(has(name.into()) && has(format!("+{name}")) && !has(format!("+{name},-{name}")), "{name} on {arch}");
    }
}

#[test]
fn items_apply_left_to_right_and_an_empty_list_does_nothing() {
    assert_eq!(removed("haswell", " -fma , +fma "), []);
    assert_eq!(removed("haswell", "+fma,-fma"), [Fma]);
    for empty in ["", " ", ",", "\"\""] {
        assert_eq!(removed("haswell", empty), []);
    }
}

#[test]
fn lists_work_as_people_type_them() {
    assert_eq!(removed("skylake-x", "-AVX512F"), [Avx512f]);
    for list in ["-avx2 -fma", "-avx2;-fma", "-avx2,, -FMA,", "- avx2, - fma\n"] {
        assert_eq!(removed("haswell", list), [Avx2, Fma], "{list}");
    }
    assert_eq!(removed("haswell", "\"-avx2\""), [Avx2]);
    assert_eq!(removed("haswell", "'-avx2'"), [Avx2]);
    assert_eq!(removed("sapphire-rapids", "-amx_int8"), [AmxInt8]);
    assert_eq!(removed("sapphire-rapids", "-avx512_vnni"), [Avx512Vnni]);
}

#[test]
fn removing_a_feature_removes_all_that_depends_on_it() {
    assert_eq!(removed("sapphire-rapids", "-avx512f"), [Avx512f, Avx512Vnni, Avx512Bf16, Avx512Fp16, AmxInt8, AmxBf16]);
    assert_eq!(edited("sapphire-rapids", "-x86_64"), IsaSet::EMPTY);
}

#[test]
#[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
fn another_architectures_feature_can_be_removed_but_not_added() {
    assert_eq!(removed("neoverse-v2", "-avx512f"), []);
    assert_eq!(removed("neoverse-v2", "=avx2"), []);
    let error = cpu("zen3").edited("+neon").unwrap_err();
    assert_eq!(error, Error::FeatureUnavailable { feature: Neon, arch: Arch::X86_64 });
    assert_eq!(error.to_string(), "cannot add `neon`: x86_64 has no such feature");
}

#[test]
fn a_cap_keeps_its_generation() {
    assert_eq!(edited("zen5", "=avx2"), IsaSet::of(&[X86_64, Avx, Avx2, Fma, F16c]));
    assert_eq!(edited("zen5", "=generic"), IsaSet::EMPTY);
    assert_eq!(edited("nehalem", "=avx2"), IsaSet::of(&[X86_64]));
}

#[test]
fn a_misspelt_feature_is_an_error_that_suggests_the_right_one() {
    let error = cpu("zen5").edited("-avx521f").unwrap_err();
    assert_eq!(error, Error::UnknownName { kind: "CPU feature", name: "avx521f".into(), nearest: Some("avx512f") });
    assert_eq!(error.to_string(), "unknown CPU feature `avx521f`; did you mean `avx512f`?");
    for nameless in ["-", "avx2,+", "=,avx2", "-generic"] {
        assert!(matches!(cpu("zen5").edited(nameless), Err(Error::InvalidArgument(_))), "{nameless}");
    }
}

#[test]
fn a_host_gets_back_only_what_was_detected() {
    let (host, bare) = (Host::detect(), Host::detect().edited("=generic").unwrap());
    assert_eq!(bare.removed(), host.cpu().isa);
    for &feature in Feature::ALL {
        match bare.edited(&format!("+{feature}")) {
            Ok(restored) => {
                assert!(restored.cpu().isa.contains(feature) && host.cpu().isa.includes(restored.cpu().isa))
            }
            Err(error) => {
                assert!(!host.cpu().isa.contains(feature));
                assert_eq!(error, Error::FeatureUnavailable { feature, arch: Arch::NATIVE });
                assert!(error.to_string().contains(&format!("`{feature}`")));
            }
        }
    }
}
