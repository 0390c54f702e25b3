"""The parts of `FeedGenerator`.

`usage` reads from the graph what each input is for, with the table in `operands`. `sizes` chooses
shapes that suit the model's `strides`, and `values` fills them. `variations` and `explorations`
change feeds that work.
"""
