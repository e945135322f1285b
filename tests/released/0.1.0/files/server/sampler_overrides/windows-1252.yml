# Réglages
top_p: &same
	override:	0.9
	force: yes
typical: *same
