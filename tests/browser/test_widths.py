"""Outputs fit a narrow notebook, with every fold open."""

CELLS = [
    "%load_ext nbmem\nimport nbmem, torch",
    "layer = torch.nn.TransformerEncoderLayer(256, 4)",
    "encoder_of_the_second_stage = torch.nn.TransformerEncoder(layer, 2)",
    "%%memtrack --modules --lines\nloss = encoder_of_the_second_stage(torch.ones(64, 8, 256)).sum()",
    "for n in range(30): globals()[f'validation_activations_of_layer_{n}'] = [str(i) for i in range(9000)]",
    "%memreport",
    "%memwhy encoder_of_the_second_stage.layers[0].self_attn.out_proj.weight",
    "nbmem.cells()",
    "%memclean loss",
]
WIDTHS = """() => [...document.querySelectorAll('.jp-OutputArea-output > .mathjax_ignore')].map(output => {
    output.style.width = '580px';
    output.querySelectorAll('details').forEach(fold => fold.open = true);
    return output.scrollWidth;
})"""


def test_outputs_fit_600_pixels(open_tab):
    tab = open_tab()
    tab.page.set_viewport_size({"width": 1400, "height": 5000})
    for code in CELLS:
        tab.run(code)
    assert tab.page.evaluate(WIDTHS) == [580] * 5
