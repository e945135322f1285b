# Modèle
model:
	model_name: cafe
	max_seq_len:	8,192
	template_vars_default: {enable_thinking: no, size: 1e-5, date: 2024-07-26}
