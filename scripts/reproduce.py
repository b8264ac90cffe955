"""Print this project's results beside the tables of the SURF and Controllable PFL papers."""

import argparse

import torch

from scripts.reproduction import digits, learning, spacing

TABLES = {
    "gear": spacing.make_gear_table,
    "fishwood": spacing.make_fishwood_table,
    "concave": spacing.make_concave_table,
    "accuracy": learning.make_accuracy_table,
    "scalarizations": learning.make_scalarization_table,
    "digits": digits.make_digits_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="tables to print")
    torch.set_num_threads(1)
    for name in parser.parse_args().only:
        print(f"## {name}\n")
        for index, row in enumerate(TABLES[name]()):
            if index == 0:
                print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
            print(f"| {' | '.join(row.values())} |", flush=True)
        print()


if __name__ == "__main__":
    main()
