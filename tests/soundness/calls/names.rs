//! Names and feature lists as people mistype them, and questions to dispatch that no product would ask.

use millstone::dispatch::Query;
use millstone::inventory::{Layout, Order};
use millstone::isa::{Arch, Cpu, Feature, Host};
use millstone::{DataType, DataTypes, Format, Result};

use super::Dice;

const PUNCTUATION: [&str; 14] = [",-", ",+", " =", ",", ";", "\"", "'", "-", "+", "=", "_", "\t", "\u{a0}", "\u{1b}["];

fn text(dice: &mut Dice) -> String {
    let piece = |dice: &mut Dice| match dice.below(16) {
        ..6 => format!(",{}{}", dice.pick(&["-", "=", "+", ""]), dice.pick(Feature::ALL)),
        6..9 => dice.pick(Feature::ALL).name().to_uppercase(),
        9 => dice.pick(Format::ALL).name().into(),
        10 => "generic".into(),
        11..14 => dice.pick(&PUNCTUATION).into(),
        _ => String::from_utf8_lossy(&[dice.byte(), dice.byte()]).into(),
    };
    (0..dice.below(5)).map(|_| piece(dice)).collect()
}

pub fn names(dice: &mut Dice) -> Result<()> {
    let (text, host) = (text(dice), Host::detect());
    let outcome = match dice.below(8) {
        0 => text.parse::<Format>().map(|format| assert_eq!(format.name().parse(), Ok(format))),
        1 => Cpu::named(&text).map(drop).or(text.parse::<Arch>().map(drop)),
        2 => dice.engine().dispatcher().inventory().kernel(&text).map(drop),
        3 => {
            let arch = dice.pick(Arch::ALL);
            Cpu::baseline(arch).edited(&text).map(|cpu| assert!(arch.features().includes(cpu.isa), "{text:?}"))
        }
        // What an engine may run rests on this.
        _ => host.edited(&text).map(|edited| assert!(host.cpu().isa.includes(edited.cpu().isa), "{text:?}")),
    };
    outcome.inspect_err(|error| assert!(!error.to_string().contains(char::is_control), "{error:?}"))
}

pub fn queries(dice: &mut Dice) -> Result<()> {
    let mut query = Query::new(dice.pick(Format::ALL)).precision(dice.precision());
    query.packing = dice.maybe(2, |dice| {
        let format = dice.maybe(8, |dice| dice.pick(Format::ALL)).unwrap_or(query.weights);
        let odd = [Order::Panels(dice.byte().into()), Order::SignedPanels(dice.byte()), Order::BytePanels];
        let orders = [Layout::panels(format).order, dice.pick(&odd), Order::Rows, Order::Columns, Order::Scattered];
        Layout { format, order: dice.pick(&orders) }
    });
    if dice.one_in(2) {
        query = query.types(dice.pick(DataType::ALL), dice.pick(DataType::ALL));
        query.accumulators = DataTypes::of(&[dice.pick(DataType::ALL), DataType::F32]);
    }
    query.allow_extractor = !dice.one_in(4);
    [query.m, query.k, query.n] = [(); 3].map(|()| (!dice.one_in(4)).then(|| dice.size()));

    let dispatcher = dice.engine().dispatcher();
    let choice = dispatcher.choose(&query);
    if dice.one_in(8) {
        assert_eq!(dispatcher.explain(&query).choice, choice.clone().ok());
    }
    choice.map(|choice| assert!(choice.kernel.is_built() && dispatcher.cpu().isa.includes(choice.kernel.needs)))
}
